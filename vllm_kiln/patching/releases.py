"""Releases of a package as text. One that has been read once needs no network again."""

from __future__ import annotations

import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import requests
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from vllm_kiln.downloads import store
from vllm_kiln.downloads.package_sources import OfferedFile, PackageSources
from vllm_kiln.errors import UnavailableError, UsageError
from vllm_kiln.files import file_sha256, value_sha256, write_atomically
from vllm_kiln.leftovers import scratch_folder
from vllm_kiln.locking.lock_file import LockedFile
from vllm_kiln.locking.python_files import release_files, source_release
from vllm_kiln.patching.unpacking import filling, releases_folder, unpack
from vllm_kiln.progress import Progress
from vllm_kiln.redaction import redact
from vllm_kiln.site.settings import Site


@dataclass(frozen=True)
class Release:
    version: str
    folder: Path
    """The package itself. It does not exist if the release has no package of that name."""


def _stored(package: str, version: str, sha256: str) -> Release:
    return Release(version, releases_folder() / f"{package}-{version}-{sha256[:16]}" / package)


def _recalled(package: str, folder_name: str) -> Release | None:
    folder = releases_folder() / folder_name
    return Release(folder_name.split("-")[1], folder / package) if folder.is_dir() else None


def _within(versions: Collection[Version], ranges: list[str]) -> list[Version]:
    return [version for text in ranges for version in SpecifierSet(text).filter(versions)]


class Releases:
    """Packages go by their import names."""

    def __init__(self, site: Site, progress: Progress) -> None:
        self._site, self._progress = site, progress

    @cached_property
    def _sources(self) -> PackageSources:
        return PackageSources(self._site)

    def locked(self, package: str, file: LockedFile) -> Release:
        release = _stored(package, file.version, file.sha256)
        if release.folder.parent.is_dir():
            return release
        with self._progress.step(f"Read {file.name} {file.version}", "download"):
            self._sources.fetch(
                [file], self._progress
            )  # A build needs this very file, so the store keeps it.
            return self._unpack(package, OfferedFile(Path(file.file).name, file.version, "", file.sha256))

    def published(self, package: str, version: str) -> Release:
        version = Version(version).public
        memo = self._memo(package, version)
        if memo.exists() and (known := _recalled(package, memo.read_text(encoding="utf-8"))):
            return known
        try:
            files = release_files(canonicalize_name(package), version, self._sources)
        except UnavailableError:
            # The copy may have come from a mirror that is no longer configured.
            for folder in sorted(releases_folder().glob(f"{package}-{version}-*")):
                self._progress.note(f"The index cannot be reached; using the cached {package} {version}.")
                return Release(version, folder / package)
            raise
        # vLLM's wheels are ten times the size of its source. Elsewhere a wheel is what gets installed.
        wheels = sorted(
            (file for file in files if file.file.endswith(".whl")), key=lambda f: "linux" not in f.file
        )
        source = source_release(files)
        choices = (source, *wheels) if package == "vllm" else (*wheels, source)
        offer = next(filter(None, choices), None)
        if offer is None:
            raise UsageError(
                f"{package} {version} has no wheel or source release.", "Choose another version."
            )
        with self._progress.step(f"Read {package} {version}", "download"):
            release = self._unpack(package, offer)
        write_atomically(memo, release.folder.parent.name)
        return release

    def newest_version(self, package: str, ranges: list[str]) -> str:
        """The newest in any of the ranges; a pre-release only if there is nothing else."""
        versions = set()
        for offer in self._sources.offers(canonicalize_name(package)):
            with suppress(InvalidVersion):
                versions.add(Version(offer.version))
        fitting = _within(versions, ranges)
        if not fitting:
            wanted = f"{package} {' or '.join(ranges)}".strip()
            raise UsageError(f"No configured index has {wanted}.", "Check docs/site-settings.md.")
        return str(max(fitting))

    def version_in(self, package: str, ranges: list[str]) -> str:
        """Like `newest_version`, but chosen once, so that later checks agree and work offline."""
        memo = self._memo(package, ranges)
        if not memo.exists():
            try:
                write_atomically(memo, self.newest_version(package, ranges))
            except UnavailableError:
                cached = [Version(path.name.split("-")[1]) for path in releases_folder().glob(f"{package}-*")]
                if fitting := _within(cached, ranges):
                    return str(max(fitting))
                raise
        return memo.read_text(encoding="utf-8")

    def _memo(self, package: str, question: object) -> Path:
        """Two indexes may hold different files of one version, so each set of indexes has its own answers."""
        site = self._site
        indexes = [redact(url) for url in (site.python_index, *site.extra_python_indexes, *site.find_links)]
        return releases_folder("answers") / value_sha256([indexes, package, question])

    def _unpack(self, package: str, offer: OfferedFile) -> Release:
        version = str(Version(offer.version))
        if offer.sha256 and (release := _stored(package, version, offer.sha256)).folder.parent.is_dir():
            return release
        with scratch_folder() as scratch:
            archive = scratch / Path(offer.file).name
            release = _stored(package, version, self._fetch(offer, archive))
            with filling(release.folder.parent) as folder:
                unpack(archive, {package}, folder)
        return release

    def _fetch(self, offer: OfferedFile, archive: Path) -> str:
        """Goes past the store, which would keep every release that anyone has looked at."""
        if offer.sha256 and store.stored_path(offer.sha256).exists():
            archive.symlink_to(store.stored_path(offer.sha256))
            return offer.sha256
        if "://" not in offer.address:
            shutil.copyfile(offer.address, archive)
        else:
            try:
                response = self._sources.session.get(offer.address, stream=True, timeout=store.TIMEOUT)
                with response, archive.open("wb") as stream:
                    response.raise_for_status()
                    stream.writelines(response.iter_content(1 << 20))
            except requests.RequestException as error:
                raise store.unreachable(offer.address, error) from None
        sha256 = file_sha256(archive)
        if offer.sha256 not in (None, sha256):
            raise UnavailableError(
                f"{offer.file} does not have the hash that its index gives.",
                "Try again, or use another mirror.",
            )
        return sha256
