"""Once imported, note each path that this Python is about to change, and whether it exists."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from typing import Any

# For each audit event: which arguments are changed paths, each with the argument that holds its folder's descriptor.
_PATH_ARGUMENTS: dict[str, dict[int, int | None]] = {
    "open": {0: None},
    "os.chmod": {0: 2},
    "os.chown": {0: 3},
    "os.link": {1: 3},
    "os.mkdir": {0: 2},
    "os.remove": {0: 1},
    "os.rename": {0: 2, 1: 3},
    "os.rmdir": {0: 1},
    "os.symlink": {1: 2},
    "os.truncate": {0: None},
    "os.utime": {0: 3},
}
_FOLLOWS_LINKS = ("open", "os.chmod", "os.chown", "os.truncate", "os.utime")
_notes = os.open(os.environ["KILN_WRITES"], os.O_WRONLY | os.O_APPEND)


def _located(path: Any, descriptor: int | None) -> str:
    if isinstance(path, int):
        return os.readlink(f"/proc/self/fd/{path}")
    start = os.getcwd() if descriptor is None or descriptor < 0 else f"/proc/self/fd/{descriptor}"
    folder, name = os.path.split(os.path.join(start, os.fsdecode(path)).rstrip("/"))
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def _moved_along(source: str, target: str) -> Iterator[str]:
    for folder, folders, files in () if os.path.islink(source) else os.walk(source):
        for name in (*folders, *files):
            path = os.path.join(folder, name)
            yield from (path, target + path[len(source) :])


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _PATH_ARGUMENTS:
        return
    if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
        return
    paths = [
        _located(arguments[path], None if folder is None else arguments[folder])
        for path, folder in _PATH_ARGUMENTS[event].items()
    ]
    if event in _FOLLOWS_LINKS:
        paths.append(os.path.realpath(paths[0]))
    elif event == "os.rename":
        paths += _moved_along(*paths)
    for path in paths:
        os.write(_notes, b"%d%s\0" % (os.path.lexists(path), os.fsencode(path)))


sys.addaudithook(_note)
