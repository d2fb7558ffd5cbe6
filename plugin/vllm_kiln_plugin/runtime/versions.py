"""Whether a set is meant for the versions at hand."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from packaging.version import InvalidVersion

from ..source_patches.ranges import is_in_range
from . import index
from .errors import PatchError


def installed_version(package: str) -> str:
    from ..source_patches.installed import find_version

    return index.declared_versions.get(package.replace("-", "_")) or find_version(package)


def out_of_range(ranges: Mapping[str, str], version_of: Callable[[str], str]) -> str:
    """Why the set does not apply, or nothing. A package with no version rules nothing out."""
    for package, wanted in ranges.items():
        version = version_of(package)
        try:
            if version and not is_in_range(version, wanted):
                return f"it is for {package} {wanted}, not {version}"
        except InvalidVersion:
            raise PatchError(
                f"{package} calls its version {version!r}, which cannot be compared with {wanted}. "
                "Install it with a valid version, or take it out of the patch's `versions`."
            ) from None
    return ""
