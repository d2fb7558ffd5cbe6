"""Run a command, then move every file that it changed under `/staged`, for a Dockerfile's next stage to copy.

Usage: stage_changes.py COMMAND...
"""

import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

from tree_changes import changed_paths, removed_paths, snapshot

STAGED = Path("/staged")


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


def main(*command: str) -> int:
    before = snapshot(["/"])
    if exit_code := subprocess.call(command):
        return exit_code
    after = snapshot(["/"])
    removed = removed_paths(before, after)
    STAGED.mkdir()
    (STAGED / ".removed").write_bytes(b"".join(os.fsencode(path) + b"\0" for path in removed))
    for path in changed_paths(before, after):
        if os.path.lexists(path):  # A new folder moves whole, with all that is in it.
            _stage(path, is_new=path not in before)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
