"""Hashing, and writes that are whole or absent."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_SKIPPED_FOLDERS = {".git", "__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".venv"}


def file_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def value_sha256(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path to write; it takes `target`'s place only if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(target: Path, text: str) -> None:
    with replacing(target) as partial:
        partial.write_text(text, encoding="utf-8")


def source_files(root: Path) -> dict[str, Path]:
    """Map each relative path under `root` to its file, leaving out caches and version control."""
    found = {}
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name not in _SKIPPED_FOLDERS]
        for name in names:
            path = Path(folder, name)
            if name not in _SKIPPED_FOLDERS and path.is_file():
                found[path.relative_to(root).as_posix()] = path
    return dict(sorted(found.items()))


def tree_files(root: Path) -> dict[str, Path]:
    """Like `source_files`, but where `root` is the top of a git clone, without what git ignores."""
    files = source_files(root)
    if not ((root / ".git").exists() and shutil.which("git")):
        return files
    command = ["git", "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    listed = subprocess.run(command, cwd=root, capture_output=True, check=False).stdout
    ignored = set(os.fsdecode(listed).split("\0"))
    folders = tuple(name for name in ignored if name.endswith("/"))
    return {
        name: path for name, path in files.items() if name not in ignored and not name.startswith(folders)
    }
