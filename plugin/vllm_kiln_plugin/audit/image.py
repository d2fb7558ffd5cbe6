"""The image that the checks look at, and what they answer."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from importlib.metadata import Distribution, distributions
from pathlib import Path
from typing import Any, NamedTuple

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from .. import manifest

PLUGIN = "vllm-kiln-plugin"
_MOST_LISTED = 10


class Verdict(NamedTuple):
    status: str
    detail: str


@dataclass
class Image:
    home: Path = field(default_factory=manifest.home)
    search_path: list[str] = field(default_factory=lambda: list(sys.path))
    root: Path = Path("/")
    prefix: Path = Path(sys.prefix)
    uid: int = field(default_factory=os.getuid)

    @cached_property
    def spec(self) -> dict[str, Any]:
        return manifest.spec(self.home)

    @cached_property
    def declared_patches(self) -> dict[str, list[str]]:
        """The ids of the `source` and of the `runtime` patches. One of no stated kind is a source patch."""
        ids = self.spec["vllm"]["patches"]
        document = json.loads((self.home / "device.json").read_bytes())
        runtime = document.get("runtime_patches", [])
        source = document.get("source_patches", [name for name in ids if name not in runtime])
        return {"source": source, "runtime": runtime}

    @cached_property
    def copies(self) -> dict[str, list[Distribution]]:
        """Every distribution by normalised name, in the order in which Python finds them."""
        found: dict[str, list[Distribution]] = {}
        folders = dict.fromkeys(os.path.realpath(folder) for folder in self.search_path)
        for distribution in distributions(path=list(folders)):
            for name in distribution.metadata.get_all("Name", [])[:1]:
                found.setdefault(canonicalize_name(name), []).append(distribution)
        return dict(sorted(found.items()))

    @cached_property
    def installed(self) -> dict[str, Distribution]:
        return {name: copies[0] for name, copies in self.copies.items()}

    @cached_property
    def versions(self) -> dict[str, str]:
        return {name: distribution.version for name, distribution in self.installed.items()}


def judge(problems: Sequence[str], otherwise: str) -> Verdict:
    return Verdict("failed", listed(problems, "; ")) if problems else Verdict("passed", otherwise)


def listed(items: Sequence[str], separator: str = ", ") -> str:
    more = [f"and {len(items) - _MOST_LISTED} more"] if len(items) > _MOST_LISTED else []
    return separator.join([*items[:_MOST_LISTED], *more])


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def same_version(one: str, other: str) -> bool:
    try:
        return Version(one) == Version(other)
    except InvalidVersion:
        return one == other
