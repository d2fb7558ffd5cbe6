"""Releases of a package as text. One that has been read once needs no network again."""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from vllm_kiln._util.files import value_sha256, write_atomically
from vllm_kiln._util.masking import redact
from vllm_kiln._util.paths import in_image_script
from vllm_kiln.downloads.packages import OfferedFile, Packages
from vllm_kiln.downloads.store import LockedFile
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.containers import Deadline, Launch, created
from vllm_kiln.errors import UnavailableError, UsageError, last_lines
from vllm_kiln.locking.python_files import release_files, source_release
from vllm_kiln.patching.unpacking import unpack
from vllm_kiln.site.site import Site

_ARCHIVE = "/tmp/kiln-packages.tar"
_SECONDS = 600


@dataclass(frozen=True)
class Release:
    version: str
    folder: Path
    """The package itself. It does not exist if the release has no package of that name."""


def _within(versions: Collection[Version], ranges: list[str]) -> list[Version]:
    return [version for text in ranges for version in SpecifierSet(text).filter(versions)]


class Releases:
    """Packages go by their import names."""

    def __init__(self, site: Site) -> None:
        self._site, self._sources, self._folder = site, Packages(site), site.cache.folder("releases-1")

    def locked(self, package: str, file: LockedFile) -> Release:
        release = self._stored(package, file.version, file.sha256)
        if not release.folder.parent.is_dir():
            with self._site.progress.step(f"Read {file.name} {file.version}", "download"):
                self._sources.fetch([file])  # A build needs this very file, so the store keeps it.
                self._unpack(self._sources.named_path(file.sha256, file.file), release)
        return release

    def published(self, package: str, version: str) -> Release:
        version = Version(version).public
        memo = self._memo(package, version)
        if memo.exists() and (known := self._folder / memo.read_text(encoding="utf-8")).is_dir():
            return Release(known.name.split("-")[1], known / package)
        try:
            files = release_files(canonicalize_name(package), version, self._sources)
        except UnavailableError:
            # The copy may have come from a mirror that is no longer configured.
            for folder in sorted(self._folder.glob(f"{package}-{version}-*")):
                self._site.progress.note(
                    f"The index cannot be reached; using the cached {package} {version}."
                )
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
        with self._site.progress.step(f"Read {package} {version}", "download"):
            release = self._offered(package, offer)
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
                cached = [Version(path.name.split("-")[1]) for path in self._folder.glob(f"{package}-*")]
                if fitting := _within(cached, ranges):
                    return str(max(fitting))
                raise
        return memo.read_text(encoding="utf-8")

    def in_image(self, engine: Engine, reference: str, packages: set[str]) -> dict[str, Release]:
        """Those of `packages` that a local image has installed."""
        image, script = engine.local(reference), in_image_script("pack_installed")
        if image is None:
            raise UnavailableError(f"The image {reference} is not on this engine.", "Load or pull it first.")
        cache = self._site.cache
        folder = (
            cache.folder("releases-1", "images") / value_sha256([image.id, sorted(packages), script])[:32]
        )
        if not folder.is_dir():
            with self._site.progress.step(f"Read {reference}", "download"), cache.filling(folder) as partial:
                archive = partial.with_name("packages.tar")
                versions = _pack(engine, image, ["-c", script, _ARCHIVE, *sorted(packages)], archive)
                unpack(archive, packages, partial, cache)
                (partial / "versions.json").write_text(json.dumps(versions), encoding="utf-8")
        versions = json.loads((folder / "versions.json").read_bytes())
        return {name: Release(version, folder / name) for name, version in versions.items()}

    def _memo(self, package: str, question: object) -> Path:
        """Two indexes may hold different files of one version, so each set of indexes has its own answers."""
        indexes = list(map(redact, self._site.settings.python_sources))
        return self._folder / "answers" / value_sha256([indexes, package, question])

    def _stored(self, package: str, version: str, sha256: str) -> Release:
        version = str(Version(version))
        return Release(version, self._folder / f"{package}-{version}-{sha256[:16]}" / package)

    def _unpack(self, archive: Path, release: Release) -> None:
        with self._site.cache.filling(release.folder.parent) as folder:
            unpack(archive, {release.folder.name}, folder, self._site.cache)

    def _offered(self, package: str, offer: OfferedFile) -> Release:
        """It goes past the store, which would keep every release that anyone has looked at."""
        if (
            offer.sha256
            and (release := self._stored(package, offer.version, offer.sha256)).folder.parent.is_dir()
        ):
            return release
        held = offer.sha256 and self._sources.holds(offer.sha256) and self._sources.path(offer.sha256)
        with self._site.cache.scratch() as scratch:
            archive = scratch / Path(offer.file).name
            sha256 = self._sources.save(str(held or offer.address), archive)
            if offer.sha256 not in (None, sha256):
                problem = f"{offer.file} does not have the hash that its index gives."
                raise UnavailableError(problem, "Try again, or use another mirror.")
            self._unpack(archive, release := self._stored(package, offer.version, sha256))
        return release


def _pack(engine: Engine, image: Image, arguments: list[str], archive: Path) -> dict[str, str]:
    """An image may have two Pythons. The one with more of the packages is the one that serves."""
    answers, problem = [], ""
    for python in ("python", "python3"):
        with created(engine, Launch(image.id, "read", arguments, entrypoint=python)) as container:
            if (reason := container.start()) or container.wait(Deadline(_SECONDS)) != 0:
                problem = reason or container.logs() or f"no answer in {_SECONDS} s"
                continue
            versions: dict[str, str] = json.loads(container.logs(stderr=False).splitlines()[-1])
            answers.append((versions, container.read_file(_ARCHIVE) or b""))
        if "vllm" in versions:
            break
    if not answers:
        raise UnavailableError(
            f"The packages of {image.reference} cannot be read:\n{last_lines(problem, 5)}",
            "It needs `python` or `python3` on its PATH, and a platform that this engine can run.",
        )
    versions, data = max(answers, key=lambda answer: len(answer[0]))
    archive.write_bytes(data)
    return versions
