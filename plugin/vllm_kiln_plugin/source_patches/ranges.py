"""Whether a patch's range of versions has a version."""

from __future__ import annotations

from packaging.specifiers import SpecifierSet
from packaging.version import Version


def is_in_range(version: str, wanted: str) -> bool:
    """A commit's build, such as 0.37.0rc1.dev45, also counts as the release that it leads to.

    By the usual rules it would be in neither `<0.37` nor `>=0.37`. Raises InvalidVersion.
    """
    parsed = Version(version)
    spellings = [parsed.public, parsed.base_version] if parsed.is_devrelease else [parsed.public]
    return any(SpecifierSet(wanted).contains(spelling, prereleases=True) for spelling in spellings)
