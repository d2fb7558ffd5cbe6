"""Replaces a set of files, all or none."""

from __future__ import annotations

import os
import stat
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path


def _make_folder(folder: Path, undo: ExitStack) -> None:
    if not folder.exists():
        _make_folder(folder.parent, undo)
        folder.mkdir()
        undo.callback(folder.rmdir)
        folder.chmod(0o755)


def _remove_empty_folders(folder: Path) -> None:
    """Python would import an emptied folder as a namespace package."""
    with suppress(OSError):
        os.removedirs(folder)


def replace_files(contents: Mapping[Path, bytes | None], new_modes: Mapping[Path, int]) -> None:
    """Never writes into an existing file, which may be a hard link into an installer's cache."""
    backups = []
    with ExitStack() as undo:
        for path, data in contents.items():
            before = path.stat() if path.exists() else None
            if before:
                backups.append(path.replace(path.with_name(f".{path.name}.unpatched")))
                undo.callback(backups[-1].replace, path)
            if data is None:
                continue
            _make_folder(path.parent, undo)
            undo.callback(path.unlink, missing_ok=True)
            path.write_bytes(data)
            if before and hasattr(os, "chown"):
                with suppress(OSError):
                    os.chown(path, before.st_uid, before.st_gid)
            usual_mode = stat.S_IMODE(before.st_mode) if before else 0o644
            path.chmod(new_modes.get(path, usual_mode))
        undo.pop_all()
    for backup in backups:
        backup.unlink()
    for path, data in contents.items():
        if data is None:
            _remove_empty_folders(path.parent)
