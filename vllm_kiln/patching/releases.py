"""Releases of a package as text. One that has been read once needs no network again."""

import hashlib
import json
import re
import tarfile
import zipfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from vllm_kiln._util.cache import Cache
from vllm_kiln._util.files import source_files, value_sha256, write_atomically
from vllm_kiln._util.masking import redact
from vllm_kiln._util.paths import in_image_script
from vllm_kiln.downloads.indexes import OfferedFile
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.downloads.store import ARCHIVE_ERRORS, LockedFile, Store
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.containers import Deadline, created
from vllm_kiln.engine.launch import Launch
from vllm_kiln.errors import UnavailableError, UsageError, last_lines
from vllm_kiln.locking.python_files import release_files, source_release
from vllm_kiln.site.site import Site

OTHER_FILES = "other-files.json"
"""Beside the package: the hash of each file that the release has outside it."""
COMPILED = re.compile(r".*\.(so(\.\d+)*|a|o|pyc|pyd|dll|dylib)")
_HEADER = re.compile(r".*/include/.*\.(h|hpp|cuh)")  # torch has ten thousand.
_IMPORT_NAME = re.compile(r"(?:.*site-packages/|[^/]+\.data/p\w+lib/)?(\w+)/")
_ARCHIVE = "/tmp/kiln-packages.tar"
_SECONDS = 600


@dataclass(frozen=True)
class PackageText:
    version: str
    folder: Path
    """The package itself. It does not exist if the release has no package of that name."""

    @property
    def is_unpacked(self) -> bool:
        return self.folder.parent.is_dir()


def _within(versions: Collection[Version], ranges: list[str]) -> list[Version]:
    return [version for text in ranges for version in SpecifierSet(text).filter(versions)]


def _file_to_read(package: str, files: list[OfferedFile]) -> OfferedFile | None:
    wheels = [offer for offer in files if offer.file.endswith(".whl")]
    linux_wheels = [offer for offer in wheels if "linux" in offer.file]
    wheel = next(iter(linux_wheels or wheels), None)
    source = source_release(files)
    # vLLM's wheels are ten times the size of its source. Of other packages, a wheel is what gets installed.
    if package == "vllm":
        return source or wheel
    return wheel or source


def _is_yanked(release: list[OfferedFile]) -> bool:
    return all(file.is_yanked for file in release)


class Releases:
    """Packages go by their import names."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._sources = Packages(site)
        self._folder = site.cache.folder("releases-1")

    def locked(self, package: str, file: LockedFile) -> PackageText:
        release = self._stored(package, file.version, file.sha256)
        if not release.is_unpacked:
            with self._site.progress.step(f"Read {file.name} {file.version}", "download"):
                self._sources.fetch([file])  # A build needs this very file, so the store keeps it.
                self._unpack(self._sources.named_path(file.sha256, file.file), release)
        return release

    def published(self, package: str, version: str) -> PackageText:
        version = Version(version).public
        memo = self._memo(package, version)
        if memo.exists():
            known = self._folder / memo.read_text(encoding="utf-8")
            if known.is_dir():
                return PackageText(known.name.split("-")[1], known / package)
        try:
            files = release_files(canonicalize_name(package), version, self._sources)
        except UsageError:
            self._sources.indexes.check_refusals()
            raise
        except UnavailableError:
            # The copy may have come from a mirror that is no longer configured.
            cached = sorted(self._folder.glob(f"{package}-{version}-*"))
            if not cached:
                raise
            self._site.progress.note(f"The index cannot be reached; using the cached {package} {version}.")
            return PackageText(version, cached[0] / package)
        self._sources.indexes.check_refusals(strict=False)
        offer = _file_to_read(package, files)
        if offer is None:
            raise UsageError(
                f"{package} {version} has no wheel or source release.", "Choose another version."
            )
        with self._site.progress.step(f"Read {package} {version}", "download"):
            release = self._download(package, offer)
        write_atomically(memo, release.folder.parent.name)
        return release

    def newest_version(self, package: str, ranges: list[str]) -> str:
        """The newest in any of the ranges; a pre-release or a yanked one only if there is nothing else."""
        releases = self._sources.releases(canonicalize_name(package))
        kept = [version for version, files in releases.items() if not _is_yanked(files)]
        fitting = _within(kept, ranges) or _within(releases, ranges)
        self._sources.indexes.check_refusals(strict=not fitting)
        if not fitting:
            wanted = f"{package} {' or '.join(ranges)}".strip()
            raise UsageError(f"No configured index has {wanted}.", "Check docs/reference/settings.md.")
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

    def in_image(self, engine: Engine, reference: str, packages: set[str]) -> dict[str, PackageText]:
        """Those of `packages` that a local image has installed."""
        image = engine.local(reference)
        if image is None:
            raise UnavailableError(f"The image {reference} is not on this engine.", "Load or pull it first.")
        script = in_image_script("pack_installed")
        cache = self._site.cache
        key = value_sha256([image.id, sorted(packages), script])
        folder = cache.folder("releases-1", "images") / key[:32]
        if not folder.is_dir():
            with self._site.progress.step(f"Read {reference}", "download"), cache.filling(folder) as filled:
                archive = filled.with_name("packages.tar")
                versions = _copy_packages_out(
                    engine, image, ["-c", script, _ARCHIVE, *sorted(packages)], archive
                )
                _unpack_packages(archive, packages, filled, cache)
                (filled / "versions.json").write_text(json.dumps(versions), encoding="utf-8")
        versions = json.loads((folder / "versions.json").read_bytes())
        return {name: PackageText(version, folder / name) for name, version in versions.items()}

    def _memo(self, package: str, question: object) -> Path:
        """Two indexes may have different files of one version, so each set of indexes has its own answers."""
        settings = self._site.settings
        indexes = list(map(redact, (*settings.python_sources, *settings.package_indexes)))
        return self._folder / "answers" / value_sha256([indexes, package, question])

    def _stored(self, package: str, version: str, sha256: str) -> PackageText:
        version = str(Version(version))
        return PackageText(version, self._folder / f"{package}-{version}-{sha256[:16]}" / package)

    def _unpack(self, archive: Path, release: PackageText) -> None:
        with self._site.cache.filling(release.folder.parent) as folder:
            _unpack_packages(archive, {release.folder.name}, folder, self._site.cache)

    def _download(self, package: str, offer: OfferedFile) -> PackageText:
        """The archive is not put in the store, which would keep every release that anyone has looked at."""
        location = offer.address
        if offer.sha256:
            release = self._stored(package, offer.version, offer.sha256)
            if release.is_unpacked:
                return release
            if self._sources.contains(offer.sha256):
                location = str(self._sources.path(offer.sha256))
        with self._site.cache.scratch() as scratch:
            archive = scratch / Path(offer.file).name
            sha256 = self._sources.save(location, archive)
            if offer.sha256 not in (None, sha256):
                problem = f"{offer.file} does not have the hash that its index gives."
                raise UnavailableError(problem, "Try again, or use another mirror.")
            release = self._stored(package, offer.version, sha256)
            self._unpack(archive, release)
        return release


def _copy_packages_out(engine: Engine, image: Image, arguments: list[str], archive: Path) -> dict[str, str]:
    """An image may have two Pythons. The one with more of the packages is the one that serves."""
    answers = []
    problem = ""
    for python in ("python", "python3"):
        with created(engine, Launch(image.id, "read", arguments, entrypoint=python)) as container:
            reason = container.start()
            if reason or container.wait(Deadline(_SECONDS)) != 0:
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


def _members(archive: Path, cache: Cache) -> Iterator[tuple[str, Callable[[], bytes]]]:
    """Each file's name, and a function that reads it."""
    if archive.suffix in (".whl", ".zip"):
        with zipfile.ZipFile(archive) as zipped:
            names = (name for name in zipped.namelist() if not name.endswith("/"))
            yield from ((name, partial(zipped.read, name)) for name in names)
    elif archive.suffix == ".conda":
        from rattler.package_streaming import extract

        with cache.scratch() as folder:
            extract(archive, folder)
            yield from ((name, path.read_bytes) for name, path in source_files(folder).items())
    else:
        with tarfile.open(archive, bufsize=1 << 20) as tar:
            for member in tar:
                stream = tar.extractfile(member) if member.isfile() else None
                if stream:
                    yield member.name, stream.read


def folder_names(locked: LockedFile, store: Store) -> set[str]:
    """Every folder's name that may become an import name when this wheel, source or conda package is installed."""
    file = locked.file
    archive = store.named_path(locked.sha256, locked.file)
    if "/" in file:
        paths = [path for path in store.conda_paths(locked) if "site-packages/" in path]
    else:
        paths = [name for name, _ in _members(archive, store.site.cache)]
    if file.endswith((".tar.gz", ".zip")):  # Only its build knows which of them it installs.
        return {folder for path in paths for folder in path.split("/")[:-1]}
    matches = [_IMPORT_NAME.match(path) for path in paths]
    return {found[1] for found in matches if found}


def _unpack_packages(archive: Path, packages: set[str], folder: Path, cache: Cache) -> None:
    """Write each package's folder from a wheel, source release, conda package or plain tar file."""
    is_source = archive.name.endswith((".tar.gz", ".zip"))
    prefix = re.compile(r"[^/]+/(src/)?" if is_source else r"(lib/python[^/]+/)?site-packages/|")
    others = {}
    try:
        for name, read in _members(archive, cache):
            found = prefix.match(name)
            path = name[found.end() :] if found else name
            parts = path.split("/")
            if {"", ".."} & set(parts) or COMPILED.fullmatch(path):
                continue
            if parts[0] in packages and len(parts) > 1 and (is_source or not _HEADER.fullmatch(path)):
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_bytes(read())
            elif is_source:
                others[path] = hashlib.sha256(read()).hexdigest()
    except ARCHIVE_ERRORS as error:
        raise UnavailableError(f"{archive.name} is damaged: {error}", "Use another mirror.") from None
    (folder / OTHER_FILES).write_text(json.dumps(others), encoding="utf-8")
