"""Tell whether a cached file or folder is still as it was made, where no lock gives its hash."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from vllm_kiln.files import file_sha256, value_sha256, write_atomically
from vllm_kiln.source_trees import list_tree


def seal(path: Path) -> None:
    write_atomically(_seal_of(path), _digest(path))


def is_intact(path: Path) -> bool:
    with suppress(OSError):
        return _seal_of(path).read_bytes() == _digest(path).encode()
    return False


def _seal_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.seal")


def _digest(path: Path) -> str:
    files = list_tree(path, fetched=True).files if path.is_dir() else {"": path}
    return value_sha256({name: [file_sha256(it), os.access(it, os.X_OK)] for name, it in files.items()})
