"""Run a command, then move every file that it changed under `/staged`, for the next stage to copy.

Usage: stage_changes.py python|anywhere COMMAND...
"""

import os
import shutil
import stat
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

STAGED = Path("/staged")
_NOT_CONTENTS = {"/dev", "/inputs", "/kiln-downloads", "/proc", "/sys", "/tmp"}
Snapshot = dict[str, tuple[int, ...]]


def snapshot(roots: Iterable[str]) -> Snapshot:
    found: Snapshot = {}
    folders = [root for root in roots if os.path.isdir(root)]
    while folders:
        with os.scandir(folders.pop()) as entries:
            for entry in entries:
                status = entry.stat(follow_symlinks=False)
                found[entry.path] = (status.st_mode, status.st_uid, status.st_gid)
                if stat.S_ISDIR(status.st_mode):
                    folders.append(entry.path)
                else:
                    found[entry.path] += (status.st_size, status.st_mtime_ns)
    return found


def _everything() -> Snapshot:
    top = {f"/{name}" for name in os.listdir("/")} - _NOT_CONTENTS
    entries: Snapshot = {path: (os.lstat(path).st_mode,) for path in top}
    return entries | snapshot(path for path in top if not os.path.islink(path))


def _python_only() -> Snapshot:
    os.makedirs("/opt/kiln", exist_ok=True)
    return snapshot({os.path.realpath(sysconfig.get_path("data")), "/opt/kiln"})


def _stage(path: str, is_new: bool) -> None:
    target = STAGED / path[1:]
    for folder in reversed(Path(path).parents[:-1]):
        _copy_folder(folder)
    if os.path.isdir(path) and not os.path.islink(path) and not is_new:
        _copy_folder(Path(path))
    else:
        shutil.move(path, target)


def _copy_folder(folder: Path) -> None:
    """COPY applies a folder's owner and mode over the existing one's, so they must match."""
    target = STAGED / folder.relative_to("/")
    if not target.exists():
        status = folder.stat()
        target.mkdir()
        os.chown(target, status.st_uid, status.st_gid)
        target.chmod(stat.S_IMODE(status.st_mode))


def main(where: str, *command: str) -> int:
    look = _python_only if where == "python" else _everything
    before = look()
    if exit_code := subprocess.call(command):
        return exit_code
    after = look()
    STAGED.mkdir()
    removed = sorted(before.keys() - after.keys())
    (STAGED / ".removed").write_bytes(b"".join(os.fsencode(path) + b"\0" for path in removed))
    for path in sorted(path for path in after if after[path] != before.get(path)):
        if os.path.lexists(path):  # A new folder moves whole, with all that is in it.
            _stage(path, is_new=path not in before)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
