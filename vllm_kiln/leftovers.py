"""Remove what a killed run left behind.

While a run holds something temporary, it keeps a locked note about it in the cache. The kernel drops the lock however
the run ends, so a note that can be locked is a dead run's.
"""

from __future__ import annotations

import fcntl
import json
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vllm_kiln.paths import cache_folder, cache_root


@contextmanager
def swept_if_killed(kind: str, name: str) -> Iterator[None]:
    """The block removes the thing itself, or decides to keep it."""
    path = cache_folder("leftovers") / uuid.uuid4().hex
    with path.open("w") as note:
        try:
            fcntl.flock(note, fcntl.LOCK_EX)
            print(json.dumps([kind, name]), file=note, flush=True)
            yield
        finally:
            path.unlink(missing_ok=True)


def sweep(kind: str, remove: Callable[[str], object]) -> None:
    for path in cache_root().glob("leftovers/*"):
        # A note that is locked, gone or still empty is a living run's.
        with suppress(OSError, ValueError), path.open() as note:
            fcntl.flock(note, fcntl.LOCK_EX | fcntl.LOCK_NB)
            noted_kind, name = json.load(note)
            if noted_kind == kind and path.exists():
                remove(name)
                path.unlink()


@contextmanager
def temporary_path(path: Path) -> Iterator[Path]:
    """Whatever the block makes there, a file or a folder, is removed afterwards."""
    with swept_if_killed("path", str(path.absolute())):
        try:
            yield path
        finally:
            _remove_path(str(path))


@contextmanager
def scratch_folder(*, for_all_users: bool = False) -> Iterator[Path]:
    """A private folder on the cache's disk. Other users may be unable to reach that, so theirs is elsewhere."""
    parent = Path(tempfile.gettempdir()) if for_all_users else cache_folder("scratch")
    with temporary_path(parent / f"kiln-{uuid.uuid4().hex}") as folder:
        folder.mkdir(0o700)
        yield folder


def sweep_paths() -> None:
    sweep("path", _remove_path)


def _remove_path(name: str) -> None:
    path = Path(name)
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
