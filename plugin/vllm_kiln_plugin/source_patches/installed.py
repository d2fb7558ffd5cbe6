"""Finds installed packages, and works out what must change beside their sources."""

from __future__ import annotations

import base64
import csv
import glob
import hashlib
import importlib.metadata
import importlib.util
import io
import marshal
import os
import sys
from collections.abc import Collection
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path

from .hunks import decode, encode
from .syntax import compile_source
from .trees import Tree

Contents = dict[Path, bytes | None]  # None deletes the file.
_CHECKED_HASH = (0b11).to_bytes(4, "little")


def find_folder(name: str) -> Path | None:
    # `python -m` puts the working folder first, and a checkout there is not the installed package.
    search = sys.path[1:] if sys.path[0] in ("", os.getcwd()) else sys.path
    specs = [
        PathFinder.find_spec(name, search) if finder is PathFinder else finder.find_spec(name, None)
        for finder in sys.meta_path
        if hasattr(finder, "find_spec")
    ]
    # A leftover folder without __init__.py must not hide an editable install.
    for spec in sorted(filter(None, specs), key=lambda spec: spec.origin is None):
        locations = list(spec.submodule_search_locations or ())
        if locations:
            return Path(locations[0]).resolve()
    return None


def find_version(name: str) -> str:
    """Empty when no distribution provides the package."""
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(name)
    providers = importlib.metadata.packages_distributions().get(name)
    return importlib.metadata.version(providers[0]) if providers else ""


def _bytecode(source: Path, text: str | None) -> Contents:
    """Checked-hash bytecode stays valid whatever times an image gives its files."""
    cache = source.parent / "__pycache__"
    contents: Contents = dict.fromkeys(cache.glob(f"{glob.escape(source.stem)}.*.pyc"))
    if text is not None:
        with suppress(SyntaxError, ValueError):  # It did not compile before the patch either.
            code = marshal.dumps(compile_source(text, str(source)))
            header = importlib.util.MAGIC_NUMBER + _CHECKED_HASH + importlib.util.source_hash(encode(text))
            contents[cache / f"{source.stem}.{sys.implementation.cache_tag}.pyc"] = header + code
    return contents


def _record_row(name: str, data: bytes) -> list[str]:
    if name.endswith(".pyc"):
        return [name, "", ""]
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
    return [name, f"sha256={digest}", str(len(data))]


def _distribution_records(folder: Path, contents: Contents) -> Contents:
    """The RECORD files that list these files. An editable install has none."""
    changed = {path.relative_to(folder.parent).as_posix(): data for path, data in contents.items()}
    anchors = {*changed, f"{folder.name}/__init__.py"}
    updated: Contents = {}
    for record in sorted(folder.parent.glob("*.dist-info/RECORD")):
        text = decode(record.read_bytes())
        if f"{folder.name}/" not in text:
            continue
        rows = {row[0]: row for row in csv.reader(text.splitlines()) if row}
        if anchors.isdisjoint(rows):
            continue
        for name, data in changed.items():
            if data is None:
                rows.pop(name, None)
            else:
                rows[name] = _record_row(name, data)
        output = io.StringIO()
        csv.writer(output, lineterminator="\n").writerows(rows.values())
        updated[record] = encode(output.getvalue())
    return updated


def contents_to_write(tree: Tree, with_new_modes: Collection[Path]) -> Contents:
    """The tree's edited files, their bytecode and their distribution's RECORD."""
    contents: Contents = {}
    for path, text in sorted(tree.edits.items()):
        if text != Tree(tree.folder).read(path):
            contents[tree.file(path)] = None if text is None else encode(text)
            if path.endswith(".py"):
                contents |= _bytecode(tree.file(path), text)
    # A file that only gets a mode is written anew too. That changes its time, which its old bytecode goes by.
    for file in sorted(set(with_new_modes) - contents.keys()):
        if file.is_relative_to(tree.folder) and file.exists():
            data = file.read_bytes()
            contents[file] = data
            if file.suffix == ".py":
                contents |= _bytecode(file, decode(data))
    if contents:
        contents |= _distribution_records(tree.folder, contents)
    return contents
