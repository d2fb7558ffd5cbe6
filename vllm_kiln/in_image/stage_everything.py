"""Like stage_changes.py, for a command that writes all over the file system.

Usage: stage_everything.py COMMAND...
"""

from __future__ import annotations

import os
import subprocess
import sys

from stage_changes import STAGED, Snapshot, _stage, changed_paths, snapshot

_NOT_CONTENTS = {"/dev", "/inputs", "/proc", "/sys", "/tmp"}


def _everything() -> Snapshot:
    top = {f"/{name}" for name in os.listdir("/")} - _NOT_CONTENTS
    entries: Snapshot = {path: (os.lstat(path).st_mode,) for path in top}
    return entries | snapshot(path for path in top if not os.path.islink(path))


def main(command: list[str]) -> int:
    before = _everything()
    if exit_code := subprocess.call(command):
        return exit_code
    after = _everything()
    STAGED.mkdir()
    removed = sorted(before.keys() - after.keys())
    (STAGED / ".removed").write_bytes(b"".join(os.fsencode(path) + b"\0" for path in removed))
    for path in changed_paths(before, after):
        if os.path.lexists(path):
            _stage(path, is_new=path not in before)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
