"""Where a distribution's files are, however it was installed, and where package managers leave their caches.

The steps of a build import this file alone, so it imports nothing else of the plugin.
"""

from __future__ import annotations

import ast
import csv
import glob
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.metadata import Distribution
from pathlib import Path
from typing import NamedTuple

BASE_CACHES = "base-caches.json"
"""The record, in /opt/kiln, of the files that a vendor's base had in its package caches."""
_CACHES = (
    *(f"{home}/.cache/{tool}/*" for home in ("root", "home/*") for tool in ("pip", "uv", "rattler")),
    *(f"{home}/.conda/pkgs/*" for home in ("root", "home/*")),
    "opt/conda/pkgs/*",
    "var/cache/apt/*.bin",
    "var/cache/apt/archives/*.deb",
    "var/lib/apt/lists/*_Packages*",
)
_EDITABLE_MAPPING = re.compile(r"^MAPPING\b[^=]*= *(\{.*?\})$", re.MULTILINE | re.DOTALL)


class Recorded(NamedTuple):
    name: str
    """The path as RECORD has it, from the folder that the distribution is installed in."""
    path: str
    digest: str
    size: int


def recorded_files(distribution: Distribution) -> list[Recorded]:
    """Read as plain text, which is many times faster than `Distribution.files`."""
    folder = os.path.join(str(distribution.locate_file("")), "")
    files = []
    for row in csv.reader((distribution.read_text("RECORD") or "").splitlines()):
        if row and not row[0].endswith(".pyc"):
            name, digest, size = [*row, "", ""][:3]
            path = name if name.startswith("/") else folder + name
            files.append(Recorded(name, path, digest, int(size) if size.isdigit() else 0))
    return files


def package_folders(package: str, search_path: list[str]) -> list[Path]:
    """Where `import package` leads. An editable install adds to the path, or has a finder of its own."""
    spec = PathFinder.find_spec(package, search_path)
    if spec is None or spec.origin is None:
        for folder in search_path:
            for finder in Path(folder).glob("__editable__*.py"):
                with suppress(OSError, ValueError, SyntaxError, KeyError, IndexError):
                    mapping = ast.literal_eval(_EDITABLE_MAPPING.findall(finder.read_text())[0])
                    return [Path(mapping[package])]
    if spec is None:
        return []
    return [Path(folder) for folder in spec.submodule_search_locations or ()]


def files_under(top: Path) -> list[str]:
    """Bytecode aside. On some storage drivers, listing it takes as long as all the rest."""
    found = []
    for folder, folders, names in os.walk(top):
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        found += [os.path.join(folder, name) for name in sorted(names)]
    return found


def package_caches(root: Path, prefix: Path) -> dict[str, list[str]]:
    """Each cache folder that is not empty, with the paths directly in it. `prefix` is that of Python."""
    patterns = [os.path.join(glob.escape(str(root)), pattern) for pattern in _CACHES]
    patterns.append(f"{glob.escape(str(prefix))}/pkgs/*")
    caches: dict[str, list[str]] = {}
    for path in sorted({path for pattern in patterns for path in glob.glob(pattern)}):
        caches.setdefault(os.path.dirname(path), []).append(path)
    return caches


def file_sizes(tops: Iterable[str]) -> dict[str, int]:
    """Of each file at or under those paths."""
    paths = []
    for top in tops:
        if os.path.isfile(top):
            paths.append(top)
        for folder, _, names in os.walk(top):
            paths += [os.path.join(folder, name) for name in names]
    return {path: os.lstat(path).st_size for path in paths}
