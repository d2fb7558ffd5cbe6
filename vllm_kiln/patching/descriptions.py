"""What patches of both kinds say about themselves."""

from __future__ import annotations

from collections.abc import Callable, Iterable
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
    is_guess: bool
    """Its paths, such as `v1/core.py`, may start with a package or inside vLLM."""

    def covers(self, package: str, version: str) -> bool:
        try:
            return SpecifierSet(self.versions.get(package, "")).contains(Version(version).public, True)
        except InvalidVersion:
            return True  # The plugin says what is wrong with that version.


def describe(files: Iterable[Path]) -> list[Description]:
    names = list(dict.fromkeys(map(str, files)))
    found = call_plugin("patch_report", ["describe", *names])["patches"] if names else []
    return [Description(**patch) for patch in found]


def settle(
    patches: list[Description], vllm: Callable[[], Path], is_held: Callable[[str], bool]
) -> list[Description]:
    """Read each guess as the build will: inside vLLM, unless the image holds a package of that name."""
    files = [p.file for p in patches if p.is_guess and (p.packages == ["vllm"] or not is_held(p.packages[0]))]
    found = call_plugin("patch_report", ["settle", str(vllm()), *files])["patches"] if files else []
    settled = {patch["file"]: Description(**patch) for patch in found}
    return [settled.get(patch.file, patch) for patch in patches]
