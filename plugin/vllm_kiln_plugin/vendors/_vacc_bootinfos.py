"""Count bootstraps in `.bootinfos`. The one-line format is the vendor's, so it carries no version of ours."""

from __future__ import annotations

import fcntl
import logging
import os
import re
import time
from pathlib import Path

FILE_NAME = ".bootinfos"
RESTART_ABOVE = 10_000_000

_LINE = re.compile(rb"\[vccl\]@@@.* cycle (\d{1,100})")
_logger = logging.getLogger("vllm.kiln.vacc")


def record_boot(folder: Path = Path()) -> int | None:
    """Add one to the count and return it, or warn and return None where it cannot be written."""
    path = folder / FILE_NAME
    try:
        # Every write replaces the file, so the lock is on its folder.
        lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return _advance(path)
        finally:
            os.close(lock)
    except OSError as error:
        _logger.warning(
            "This start is not counted in %s: %s. Run in a writable working directory, with a writable %s.",
            path,
            error.strerror or error,
            FILE_NAME,
        )
        return None


def _advance(path: Path) -> int:
    # A rename would replace even a file that its owner has protected.
    if path.exists() and not path.stat().st_mode & 0o222:
        raise PermissionError("the file is read-only")
    stored = _stored_cycle(path)
    cycle = 1 if stored > RESTART_ABOVE else stored + 1
    draft = path.with_name(f"{path.name}.part")
    try:
        draft.write_text(f"[vccl]@@@{time.strftime('%Y-%m-%d %H:%M:%S')} cycle {cycle}\n", encoding="ascii")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return cycle


def _stored_cycle(path: Path) -> int:
    try:
        line = _LINE.fullmatch(path.read_bytes().strip())
    except FileNotFoundError:
        return 0
    if line is None:
        _logger.warning("%s is damaged, so its count starts again at 1.", path)
        return 0
    return int(line[1])
