"""What patches of both kinds say about themselves."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from vllm_kiln.plugin_calls import call_plugin


@dataclass(frozen=True)
class Description:
    """One file. A source patch may have several, one for each range."""

    id: str
    kind: str
    file: str
    packages: list[str]
    """The import names of the packages that it changes or calls."""
    targets: list[str]
    versions: dict[str, str]
    reason: str
    remove_when: str
    upstream: str
    processes: list[str]

    def covers(self, package: str, version: str) -> bool:
        try:
            return SpecifierSet(self.versions.get(package, "")).contains(Version(version).public, True)
        except InvalidVersion:
            return True  # The plugin says what is wrong with that version.


def describe(files: Iterable[Path]) -> list[Description]:
    names = list(dict.fromkeys(map(str, files)))
    found = call_plugin("patch_report", ["describe", *names])["patches"] if names else []
    return [Description(**patch) for patch in found]
