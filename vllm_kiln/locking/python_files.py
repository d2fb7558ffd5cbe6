"""Choose the one file of a release that an image installs."""

from bisect import bisect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache

from packaging import tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.downloads.indexes import OfferedFile
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.downloads.store import LockedFile
from vllm_kiln.errors import UsageError
from vllm_kiln.locking.lock_file import BaseContents

_OLD_MANYLINUX_NAMES = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


def release_files(name: str, version: str, sources: Packages) -> list[OfferedFile]:
    releases = sources.releases(name)
    wanted = Version(version)
    if wanted in releases:
        return releases[wanted]
    remedy = "Check your Python indexes (docs/reference/settings.md)."
    if releases:
        remedy = f"The nearest versions are {nearest_versions(releases, version)}."
    raise UsageError(f"No configured index has {name} {version}.", remedy)


def nearest_versions(published: Iterable[Version], wanted: str) -> str:
    versions = sorted(published)
    position = len(versions)
    with suppress(InvalidVersion):
        position = bisect(versions, Version(wanted))
    return ", ".join(map(str, versions[max(position - 2, 0) : position + 2]))


def best_file(files: list[OfferedFile], base: BaseContents, platform: str) -> OfferedFile | None:
    """A wheel before a source archive, and either before a yanked file."""
    not_yanked = [offer for offer in files if not offer.is_yanked]
    chosen = best_wheel(not_yanked, base, platform) or source_release(not_yanked)
    return chosen or best_wheel(files, base, platform) or source_release(files)


def best_wheel(files: list[OfferedFile], base: BaseContents, platform: str) -> OfferedFile | None:
    """From the first index that has one that fits. A yanked one is the last choice."""
    ranks = _tag_ranks(base.python, base.glibc, parse_platform(platform).machine)
    indexes = list(dict.fromkeys(offer.index for offer in files if offer.index))
    scores = {}
    for offer in files:
        try:
            _, _, build, wheel_tags = parse_wheel_filename(offer.file)
        except InvalidWheelFilename:
            continue
        accepted = [ranks[tag] for tag in wheel_tags if tag in ranks]
        if accepted:
            place = indexes.index(offer.index) if offer.index else 0
            scores[offer] = (not offer.is_yanked, -place, -min(accepted), build)
    return max(scores, key=lambda offer: scores[offer], default=None)


def source_release(files: list[OfferedFile]) -> OfferedFile | None:
    archives = [offer for offer in files if offer.file.endswith((".tar.gz", ".zip"))]
    return min(archives, key=lambda offer: offer.is_yanked, default=None)


def lock_offer(name: str, version: str, offer: OfferedFile | None, sources: Packages) -> LockedFile:
    if offer is None:
        raise UsageError(
            f"{name} {version} has no file of the wanted kind for this platform.", "Choose another version."
        )
    sha256 = offer.sha256 or sources.download(offer.address, None)
    return LockedFile(name=name, version=version, file=offer.file, sha256=sha256)


@cache
def _tag_ranks(python: str, glibc: str, machine: str) -> dict[tags.Tag, int]:
    major, minor = Version(python).release[:2]
    platforms = list(_platform_tags(Version(glibc).minor, machine))
    interpreter = f"cp{major}{minor}"
    accepted = [
        *tags.cpython_tags((major, minor), [interpreter], platforms),
        *tags.compatible_tags((major, minor), interpreter, platforms),
    ]
    return {tag: rank for rank, tag in enumerate(accepted)}


def _platform_tags(glibc_minor: int, machine: str) -> Iterator[str]:
    for minor in range(glibc_minor, 4, -1):
        yield f"manylinux_2_{minor}_{machine}"
        if minor in _OLD_MANYLINUX_NAMES:
            yield f"{_OLD_MANYLINUX_NAMES[minor]}_{machine}"
    yield f"linux_{machine}"
