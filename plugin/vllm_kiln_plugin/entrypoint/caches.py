"""Puts every compile cache into one folder for this image, so that one volume keeps them all.

A compiler's own key misses some changes, such as a patch to a file that it did not trace. So images share nothing.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from .home import is_writable
from .limits import text_of

ROOT = "VLLM_CACHE_ROOT"
# By default each of these writes to the home folder or to /tmp. vLLM itself puts DeepGEMM's cache under its root.
_COMPILERS = {
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "TILELANG_CACHE_DIR": "tilelang",
    "CUDA_CACHE_PATH": "cuda",
}
_FOLDER_NAME = re.compile(r"image-[0-9a-f]{16}")
_LAST_START = "last-start"
_KEPT_FOLDERS = 3
PROC = Path("/proc")


def place(environment: dict[str, str], records: Path, *, is_root_chosen: bool) -> list[str]:
    """Set each cache's variable, unless the user has. Returns the notes to print."""
    notes = []
    if is_root_chosen:
        folder = Path(environment[ROOT]).expanduser()
    else:
        name = f"image-{_fingerprint(records)}"
        folder = _usual_root(environment) / name
        if not _claim(folder):
            notes.append(
                f"WARNING: UID {os.getuid()} cannot write to {folder.parent}, so compiled kernels are not kept. "
                "Give this user the volume, in Kubernetes with fsGroup."
            )
            folder = Path(environment.get("TMPDIR") or "/tmp", name)
        environment[ROOT] = str(folder)
    for variable, subfolder in _COMPILERS.items():
        environment.setdefault(variable, str(folder / subfolder))
    return notes


def _usual_root(environment: Mapping[str, str]) -> Path:
    if environment.get(ROOT):  # The home folder has moved, and its volume has not.
        return Path(environment[ROOT])
    return Path(environment.get("XDG_CACHE_HOME") or Path(environment["HOME"], ".cache"), "vllm")


def _fingerprint(records: Path) -> str:
    """Of the image's software, the processors that it compiles for, and the user who will own the files."""
    digest = hashlib.sha256(repr([os.getuid(), *_processors()]).encode())
    for file in _software_records(records):
        with suppress(OSError):
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def _software_records(records: Path) -> Iterator[Path]:
    """A package's RECORD has the hash of each of its files, so a package that was added later counts too."""
    yield from sorted(records.glob("*.json"))
    yield from sorted(records.glob("runtime-patches/*"))
    for folder in sys.path:
        yield from sorted(Path(folder).glob("*.dist-info/RECORD"))


def _processors() -> list[str]:
    """A volume may follow its pod to another kind of node."""
    texts = map(text_of, [PROC / "cpuinfo", *PROC.glob("driver/nvidia/gpus/*/information")])
    return sorted(set(re.findall(r"^(?:flags|Features|Model)\s*:.*", "\n".join(texts), re.MULTILINE)))


def _claim(folder: Path) -> bool:
    """Make the folder, and mark it as in use for as long as the server runs."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(folder / _LAST_START, os.O_RDWR | os.O_CREAT, 0o644)
        os.utime(lock)
    except OSError:
        return False
    os.set_inheritable(lock, True)  # The lock must last through the exec of vLLM.
    with suppress(OSError):  # Some file systems have no locks. Nothing is removed there.
        fcntl.flock(lock, fcntl.LOCK_SH)
        _remove_old_folders(folder.parent)
    return is_writable(folder)


def _remove_old_folders(root: Path) -> None:
    """Otherwise each upgrade would leave a folder behind, until the volume is full."""
    marks = [mark for mark in root.glob(f"*/{_LAST_START}") if _FOLDER_NAME.fullmatch(mark.parent.name)]
    marks.sort(key=lambda mark: mark.stat().st_mtime_ns, reverse=True)
    for mark in marks[_KEPT_FOLDERS:]:
        with suppress(OSError), mark.open("r+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(mark.parent)
