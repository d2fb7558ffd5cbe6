"""Where a distribution's files are, however it was installed."""

from __future__ import annotations

import ast
import csv
import os
import re
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.metadata import Distribution
from pathlib import Path
from typing import NamedTuple

_EDITABLE_MAPPING = re.compile(r"^MAPPING\b[^=]*= *(\{.*?\})$", re.MULTILINE | re.DOTALL)


class Recorded(NamedTuple):
    name: str
    """The path as RECORD has it, from the folder that the distribution is installed in."""
    path: str
    digest: str
    size: int


def recorded_files(distribution: Distribution) -> list[Recorded]:
    """Read as plain text, which is many times faster than `Distribution.files`."""
    folder = str(distribution.locate_file(""))
    rows = csv.reader((distribution.read_text("RECORD") or "").splitlines())
    return [
        Recorded(name, os.path.join(folder, name), digest, int(size) if size.isdigit() else 0)
        for name, digest, size, *_ in ([*row, "", ""] for row in rows if row)
        if not name.endswith(".pyc")
    ]


def package_folders(package: str, search_path: list[str]) -> list[Path]:
    """Where `import package` leads. An editable install adds to the path, or has a finder of its own."""
    spec = PathFinder.find_spec(package, search_path)
    if spec is None or spec.origin is None:
        for finder in (file for folder in search_path for file in Path(folder).glob("__editable__*.py")):
            with suppress(OSError, ValueError, SyntaxError, KeyError, IndexError):
                return [Path(ast.literal_eval(_EDITABLE_MAPPING.findall(finder.read_text())[0])[package])]
    return [Path(folder) for folder in (spec.submodule_search_locations or ())] if spec else []


def files_under(top: Path) -> list[str]:
    """Bytecode aside. On some storage drivers, listing it takes as long as all the rest."""
    found = []
    for folder, folders, names in os.walk(top):
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        found += [os.path.join(folder, name) for name in sorted(names)]
    return found
