"""Any process of a server can say here why the server cannot run. The supervisor ends the container with that.

vLLM turns a failure in one of its processes into exit code 1 and a traceback, whatever the cause was.
"""

from __future__ import annotations

import os
from contextlib import suppress

FILE_VARIABLE = "KILN_LAST_WORDS"


def expect(state_folder: str) -> str:
    """Tell the processes that this one starts where to write. Returns that file."""
    path = os.path.join(os.path.abspath(state_folder), f"last-words-{os.getpid()}")
    with suppress(OSError):  # A container that is restarted has the same pids, and its earlier files.
        os.unlink(path)
    os.environ[FILE_VARIABLE] = path
    return path


def leave(exit_code: int, cause: str) -> bool:
    """Returns whether a supervisor will print `cause`."""
    path = os.environ.get(FILE_VARIABLE)
    if not path:
        return False
    one_line = " ".join(cause.split())
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "a", encoding="utf-8") as file:
            file.write(f"{exit_code} {one_line}\n")
    except OSError:
        return False
    return True
