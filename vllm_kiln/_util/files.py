"""Hashing, and writes that are whole or absent."""

import errno
import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SKIPPED_FOLDERS = {".git", "__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".venv"}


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
    """Yield a path to write. It takes `target`'s place only if the block succeeds, and then survives a crash."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        _flush(partial)
        partial.replace(target)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            error.filename = str(target)  # A failed write names no file, and the user must know which disk.
        raise
    finally:
        partial.unlink(missing_ok=True)
    with suppress(OSError):  # Some file systems cannot flush a folder.
        _flush(target.parent)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(target: Path, text: str) -> None:
    with replacing(target) as partial:
        partial.write_text(text, encoding="utf-8")


def source_files(root: Path) -> dict[str, Path]:
    """Map each relative path under `root` to its file, leaving out caches and version control."""
    found = {}
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name not in SKIPPED_FOLDERS]
        for name in names:
            path = Path(folder, name)
            if name not in SKIPPED_FOLDERS and path.is_file():
                found[path.relative_to(root).as_posix()] = path
    return dict(sorted(found.items()))


def is_plain_path(name: str) -> bool:
    """Whether the path stays inside any folder that it is joined to."""
    return {"", ".", ".."}.isdisjoint(name.split("/")) and "\0" not in name


def is_program(path: Path) -> bool:
    return bool(path.stat().st_mode & 0o100)
