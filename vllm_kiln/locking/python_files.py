"""Choose the one file of a release that an image installs."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache

from packaging import tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from vllm_kiln.downloads import store
from vllm_kiln.downloads.package_sources import OfferedFile, PackageSources
from vllm_kiln.errors import UsageError
from vllm_kiln.locking.lock_file import BaseContents, LockedFile
from vllm_kiln.platforms import Platform

_OLD_MANYLINUX_NAMES = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


def release_files(name: str, version: str, sources: PackageSources) -> list[OfferedFile]:
    offers = [(offer, parsed) for offer in sources.offers(name) if (parsed := _parsed(offer.version))]
    if files := [offer for offer, parsed in offers if parsed == Version(version)]:
        return files
    versions = sorted({parsed for _, parsed in offers})
    position = sum(known < Version(version) for known in versions)
    nearest = ", ".join(map(str, versions[max(position - 2, 0) : position + 2]))
    raise UsageError(
        f"No configured index has {name} {version}.",
        f"The nearest versions are {nearest}."
        if nearest
        else "Check the site's indexes (docs/site-settings.md).",
    )


def best_wheel(files: list[OfferedFile], base: BaseContents, platform: Platform) -> OfferedFile | None:
    ranks = _tag_ranks(base.python, base.glibc, platform.machine)
    fitting = []
    for offer in files:
        try:
            _, _, build, wheel_tags = parse_wheel_filename(offer.file)
        except InvalidWheelFilename:
            continue
        if accepted := [ranks[tag] for tag in wheel_tags if tag in ranks]:
            fitting.append(((-min(accepted), build), offer))
    return max(fitting, key=lambda entry: entry[0])[1] if fitting else None


def source_release(files: list[OfferedFile]) -> OfferedFile | None:
    return next((offer for offer in files if offer.file.endswith((".tar.gz", ".zip"))), None)


def lock_offer(name: str, version: str, offer: OfferedFile | None, sources: PackageSources) -> LockedFile:
    if offer is None:
        raise UsageError(
            f"{name} {version} has no file of the wanted kind for this platform.", "Choose another version."
        )
    sha256 = offer.sha256 or store.download(sources.session, offer.address, None)
    return LockedFile(name=name, version=version, file=offer.file, sha256=sha256)


def _parsed(version: str) -> Version | None:
    try:
        return Version(version)
    except InvalidVersion:
        return None


@cache
def _tag_ranks(python: str, glibc: str, machine: str) -> dict[tags.Tag, int]:
    major, minor = Version(python).release[:2]
    platforms, interpreter = list(_platform_tags(Version(glibc).minor, machine)), f"cp{major}{minor}"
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
