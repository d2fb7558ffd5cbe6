"""The tool's cache, and the removal of what a killed run left behind.

While a run holds something temporary, it keeps a locked note about it in the cache. The kernel drops the lock however
the run ends, so a note that can be locked is a dead run's.
"""

import fcntl
import json
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from vllm_kiln._util.cache_folders import FOLDERS
from vllm_kiln._util.files import file_sha256, replacing, value_sha256, write_atomically
from vllm_kiln._util.masking import redact
from vllm_kiln._util.source_trees import list_tree
from vllm_kiln.errors import UnavailableError

OWN_FOLDER = "vllm-kiln-cache-v2"
"""KILN_CACHE_DIR may hold the user's own files, under any name. The tool writes and deletes only in this subfolder."""
_HEX = "[0-9a-f]"
# The first release kept these directly in KILN_CACHE_DIR.
_WORTH_KEEPING = (
    f"locks/{_HEX * 12}/*.lock",
    f"builds/*.{_HEX * 16}.json",
    f"rehearsals/*.{_HEX * 16}.json",
    f"origins/{_HEX * 32}.json",
    f"models/{_HEX * 64}.json",
    f"downloads/{_HEX * 64}",
)


@dataclass(frozen=True)
class Log:
    """The output of a long step, kept on disk without secrets."""

    path: Path

    def write(self, output: str) -> None:
        with self.path.open("a", encoding="utf-8") as stream:
            stream.write(redact(output))

    @contextmanager
    def lines(self) -> Iterator[Callable[[bytes], None]]:
        """For output that comes in pieces. Only whole lines are written, since a piece may end inside a secret."""
        unfinished = bytearray()

        def write_piece(piece: bytes) -> None:
            unfinished.extend(piece)
            end = unfinished.rfind(b"\n") + 1
            self.write(unfinished[:end].decode(errors="replace"))
            del unfinished[:end]

        try:
            yield write_piece
        finally:
            self.write(unfinished.decode(errors="replace"))

    def text(self) -> str:
        return self.path.read_text(encoding="utf-8") if self.path.exists() else ""


@dataclass(frozen=True)
class Cache:
    root: Path
    state: Path
    """The folder for what cannot be made again, and so must outlive a purge of `root`."""
    parent: Path | None = None
    """The user's folder that KILN_CACHE_DIR names. Only `root`, inside it, is the tool's."""

    @property
    def earlier_root(self) -> Path:
        """Where the first release kept its cache. The user's own files may be there too."""
        return self.parent or self.root

    def path(self, name: str) -> Path:
        """One of the folders that cache_folders.py lists. It may not exist yet."""
        assert name in FOLDERS, name
        return self.root / name

    def folder(self, name: str, *parts: str) -> Path:
        folder = self.path(name).joinpath(*parts)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def new_log(self, subject: str, kind: str) -> Log:
        """The subject may come from an image, so it is not trusted as a path."""
        folder = self.folder("logs", Path(subject).name.lstrip(".") or "image")
        return Log(folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{kind}-{uuid.uuid4().hex[:4]}.log")

    @contextmanager
    def swept_if_killed(self, kind: str, name: str) -> Iterator[None]:
        """The block removes the thing itself, or decides to keep it."""
        path = self.folder("leftovers") / uuid.uuid4().hex
        with path.open("w") as note:
            try:
                fcntl.flock(note, fcntl.LOCK_EX)
                print(json.dumps([kind, name]), file=note, flush=True)
                yield
            finally:
                path.unlink(missing_ok=True)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Any number of commands may use the cache. They wait while it is being cleaned."""
        with ExitStack() as stack:
            with suppress(OSError):  # A command that stores nothing must work without a writable cache.
                fcntl.flock(stack.enter_context(self._open_guard()), fcntl.LOCK_SH)
            yield

    @contextmanager
    def in_use_alone(self) -> Iterator[None]:
        with self._open_guard() as guard:
            try:
                fcntl.flock(guard, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UnavailableError(
                    "Another command is using the cache.", "Run this again when it has ended."
                ) from None
            yield

    def _open_guard(self) -> IO[str]:
        return (self.folder("guards") / "in-use").open("w")

    def sweep(self, kind: str = "path", remove: Callable[[str], object] | None = None) -> None:
        for path in self.path("leftovers").glob("*"):
            # A note that is locked, gone or still empty is a living run's.
            with suppress(OSError, ValueError), path.open() as note:
                fcntl.flock(note, fcntl.LOCK_EX | fcntl.LOCK_NB)
                noted_kind, name = json.load(note)
                if noted_kind == kind and path.exists():
                    (remove or _remove_path)(name)
                    path.unlink()

    @contextmanager
    def scratch(self, *, for_all_users: bool = False) -> Iterator[Path]:
        """A private folder on the cache's disk. Other users may be unable to reach that, so theirs is elsewhere."""
        parent = Path(tempfile.gettempdir()) if for_all_users else self.folder("scratch")
        folder = parent / f"kiln-{uuid.uuid4().hex}"
        with self.swept_if_killed("path", str(folder)):
            try:
                folder.mkdir(0o700)
                yield folder
            finally:
                _remove_path(str(folder))

    @contextmanager
    def replacing(self, target: Path) -> Iterator[Path]:
        """For a file so large that a killed run must not leave a part of it behind."""
        with replacing(target) as partial, self.swept_if_killed("path", str(partial.absolute())):
            yield partial

    @contextmanager
    def filling(self, target: Path) -> Iterator[Path]:
        """Yield an empty folder, which becomes `target` only if the block succeeds."""
        with self.scratch() as scratch:
            folder = scratch / "files"
            folder.mkdir()
            yield folder
            try:
                folder.rename(target)
            except OSError:
                if not target.is_dir():  # Otherwise another run has just stored the same.
                    raise


def find_cache(environment: Mapping[str, str]) -> Cache:
    home = Path(environment.get("HOME") or Path.home())
    caches = environment.get("XDG_CACHE_HOME") or home / ".cache"
    states = environment.get("XDG_STATE_HOME") or home / ".local/state"
    state = Path(environment.get("KILN_STATE_HOME") or Path(states, "vllm-kiln")).absolute()
    if not environment.get("KILN_CACHE_DIR"):
        return Cache(Path(caches, "vllm-kiln").absolute(), state)
    parent = Path(environment["KILN_CACHE_DIR"]).absolute()
    cache = Cache(parent / OWN_FOLDER, state, parent)
    if not os.path.exists(cache.root):
        _link_earlier_files(cache)
    return cache


def _link_earlier_files(cache: Cache) -> None:
    """Hard links take no space, and a file that only looks like the tool's stays where its owner put it."""
    for pattern in _WORTH_KEEPING:
        with suppress(OSError):  # What cannot be linked is made again.
            for earlier in cache.earlier_root.glob(pattern):
                link = cache.root / earlier.relative_to(cache.earlier_root)
                link.parent.mkdir(parents=True, exist_ok=True)
                with suppress(OSError):
                    os.link(earlier, link)


def seal(path: Path) -> None:
    """Note what a cached file or folder holds, where no lock gives its hash."""
    write_atomically(Path(f"{path}.seal"), _digest(path))


def is_intact(path: Path) -> bool:
    with suppress(OSError):
        return Path(f"{path}.seal").read_bytes() == _digest(path).encode()
    return False


def _digest(path: Path) -> str:
    files = list_tree(path, fetched=True).files if path.is_dir() else {"": path}
    return value_sha256({name: [file_sha256(it), os.access(it, os.X_OK)] for name, it in files.items()})


def _remove_path(name: str) -> None:
    path = Path(name)
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
