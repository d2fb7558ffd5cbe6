"""The image that the checks look at, and what they answer."""

from __future__ import annotations

import json
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from importlib.metadata import Distribution, distributions
from pathlib import Path
from typing import Any, NamedTuple

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from .. import manifest
from .contents import Recorded, files_under, recorded_files
from .readings import Readings

PLUGIN = "vllm-kiln-plugin"
_MOST_LISTED = 10


class Verdict(NamedTuple):
    status: str
    detail: str


class _Installed(Distribution):
    """A distribution whose metadata is parsed only once, and without its long description."""

    def __init__(self, distribution: Distribution) -> None:
        self._distribution = distribution

    def read_text(self, filename: str) -> str | None:
        text = self._distribution.read_text(filename)
        if text and filename in ("METADATA", "PKG-INFO"):
            return text.partition("\n\n")[0]
        return text

    def locate_file(self, path: str | os.PathLike[str]) -> Any:
        return self._distribution.locate_file(path)

    @cached_property
    def metadata(self) -> Any:
        return super().metadata


@dataclass
class Image:
    home: Path = field(default_factory=manifest.home)
    search_path: list[str] = field(default_factory=lambda: list(sys.path))
    root: Path = Path("/")
    prefix: Path = Path(sys.prefix)
    uid: int = field(default_factory=os.getuid)
    environment: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    headers: Path = Path(sysconfig.get_path("include"))
    readings: Readings = field(default_factory=Readings)
    _listings: dict[Path, list[str]] = field(default_factory=dict, init=False)

    @cached_property
    def spec(self) -> dict[str, Any]:
        return manifest.spec(self.home)

    @cached_property
    def _device(self) -> dict[str, Any]:
        return dict(json.loads((self.home / "device.json").read_bytes()))

    @property
    def rehearsal(self) -> bool:
        return bool(self._device.get("rehearsal"))

    @property
    def is_foreign(self) -> bool:
        """Somebody else built it, and the tool has copied the plugin into this container."""
        with suppress(OSError, ValueError):  # Each check says so itself.
            return bool(self._device.get("lent"))
        return False

    @property
    def on_vendor_base(self) -> bool:
        return bool(self.spec.get("base", {}).get("image"))

    @cached_property
    def layers(self) -> dict[str, dict[str, str]]:
        """The versions that each layer installed, the base's included."""
        records = sorted((self.home / "installed").glob("*.json"))
        names = dict.fromkeys(["base", *(record.stem for record in records)])
        return {name: manifest.read(self.home / "installed" / f"{name}.json", "packages") for name in names}

    @cached_property
    def uncompiled(self) -> set[str]:
        """vLLM's files that `trim.skip_bytecode` left without bytecode."""
        record = json.loads((self.home / "installed/vllm.json").read_bytes())
        return set(map(os.path.normpath, record.get("uncompiled", ())))

    @cached_property
    def vendors_own(self) -> set[str]:
        """The packages that are still as a vendor's base had them. Their faults are not the build's."""
        if not self.on_vendor_base:
            return set()
        unchanged = set()
        for name, version in self.layers["base"].items():
            if any(same_version(copy.version, version) for copy in self.copies.get(name, ())):
                unchanged.add(name)
        return unchanged - self.recorded_outside("base")

    def recorded_outside(self, *layers: str) -> set[str]:
        """The packages that any layer but those has installed."""
        names: set[str] = set()
        for layer, packages in self.layers.items():
            if layer not in layers:
                names.update(packages)
        return names

    @cached_property
    def from_steps(self) -> set[str]:
        """Those that a step names, and those recorded by a layer after vLLM's."""
        names = self.recorded_outside("base", "dependencies", "vllm")
        for step in self.spec.get("steps", ()):
            # The name at the start of a requirement, or of a wheel's file name.
            name = re.match(r"[\w.-]+?(?=-\d.*\.whl$|[^\w.-]|$)", step["package"])
            if name:
                names.add(canonicalize_name(name[0]))
        return names

    @cached_property
    def declared_patches(self) -> dict[str, list[str]]:
        """The ids of the `source` and of the `runtime` patches. One of no stated kind is a source patch."""
        ids = self.spec["vllm"]["patches"]
        runtime = self._device.get("runtime_patches", [])
        source = self._device.get("source_patches", [name for name in ids if name not in runtime])
        return {"source": source, "runtime": runtime}

    @cached_property
    def copies(self) -> dict[str, list[Distribution]]:
        """Every distribution by normalised name, in the order in which Python finds them."""
        found: dict[str, list[Distribution]] = {}
        folders = dict.fromkeys(os.path.realpath(folder) for folder in self.search_path)
        for distribution in map(_Installed, distributions(path=list(folders))):
            name = distribution.metadata.get("Name")
            if name is not None:
                found.setdefault(canonicalize_name(name), []).append(distribution)
        return dict(sorted(found.items()))

    @cached_property
    def installed(self) -> dict[str, Distribution]:
        return {name: copies[0] for name, copies in self.copies.items()}

    @cached_property
    def versions(self) -> dict[str, str]:
        return {name: distribution.version for name, distribution in self.installed.items()}

    @cached_property
    def files(self) -> dict[str, list[Recorded]]:
        return {name: recorded_files(distribution) for name, distribution in self.installed.items()}

    def files_under(self, folder: Path) -> list[str]:
        """Two checks walk vLLM's folder, which is slow on some storage drivers."""
        if folder not in self._listings:
            self._listings[folder] = files_under(folder)
        return self._listings[folder]


def judge(problems: Sequence[str], otherwise: str, *notes: str, saw_anything: bool = True) -> Verdict:
    """A check that had nothing to look at is skipped, and `otherwise` is then the reason."""
    detail = "; ".join(filter(None, (listed(problems, "; ") or otherwise, *notes)))
    if problems:
        return Verdict("failed", detail)
    return Verdict("passed" if saw_anything else "skipped", detail)


def noted(findings: Sequence[str], excuse: str = "already so in the base") -> str:
    """Findings that do not fail a check, for its detail."""
    return f"{excuse}: {listed(findings, '; ')}" if findings else ""


def listed(items: Sequence[str], separator: str = ", ") -> str:
    shown = list(items[:_MOST_LISTED])
    if len(items) > _MOST_LISTED:
        shown.append(f"and {len(items) - _MOST_LISTED} more")
    return separator.join(shown)


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def same_version(one: str, other: str) -> bool:
    try:
        return Version(one) == Version(other)
    except InvalidVersion:
        return one == other
