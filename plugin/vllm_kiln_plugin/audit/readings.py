"""What the audit has read from files, kept so that the audit of the next build need not read them again.

No verdict is ever kept. Every check always runs in full, and only a reading of one file, such as its hash, is taken
over from the earlier audit. The tool compares the two images' layers, and says which paths may differ.
"""

from __future__ import annotations

import base64
import hashlib
import json
import os
import zlib
from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path
from typing import Any

VARIABLE = "KILN_AUDIT_READINGS"
"""It names a JSON file with the arguments of `Readings`."""


class Readings:
    def __init__(self, earlier: str = "", folders: Collection[str] = (), trees: Collection[str] = ()) -> None:
        """`earlier` is what `packed` gave in the earlier image.

        Each of `trees` may have changed with all that is under it. Each of `folders` is a folder in one of the two
        images, and that alone has changed nothing under it.
        """
        self._earlier = _unpack(earlier)
        self._current: dict[str, dict[str, Any]] = {}
        self._changed_trees = set(trees)
        self._changed_paths = {*folders, *trees}
        self._real_folder: Callable[[str], str] = cache(self._find_real_folder)
        self._folder_facts = cache(self._examine_folder)

    def of(self, path: str, read: Callable[[str], Any], topic: str) -> Any:
        """What `read(path)` gives. That must be a JSON value which depends only on that file and the `topic`.

        None says that the file could not be read, and is not kept.
        """
        folder, _, name = path.rpartition("/")
        real_folder, is_replaced = self._folder_facts(folder)
        if not real_folder:
            return read(path)
        real_path = f"{real_folder}/{name}"
        value = None
        if not is_replaced and real_path not in self._changed_paths:
            value = self._earlier.get(topic, {}).get(real_path)
        if value is None:
            value = read(path)
            # A link's target can change while the link stays the same.
            if value is None or os.path.islink(path):
                return value
        self._current.setdefault(topic, {})[real_path] = value
        return value

    def packed(self) -> str:
        """This audit's readings, as one line."""
        document = json.dumps({"reader": _reader(), "readings": self._current})
        return base64.b64encode(zlib.compress(document.encode(), 1)).decode()

    def _examine_folder(self, folder: str) -> tuple[str, bool]:
        """Its path without links, or "" if this user cannot enter it. Then whether it is in a changed tree."""
        if not (folder.startswith("/") and os.access(folder, os.X_OK)):
            return "", True
        real_folder = self._real_folder(folder)
        ancestor = real_folder
        while ancestor not in self._changed_trees:
            if ancestor == "/":
                return real_folder.rstrip("/"), False
            ancestor = os.path.dirname(ancestor)
        return real_folder.rstrip("/"), True

    def _find_real_folder(self, folder: str) -> str:
        """The same as `realpath`, but it looks at each parent only once."""
        parent, name = os.path.split(folder)
        if name in ("", ".", "..") or os.path.islink(folder):
            return os.path.realpath(folder)
        return os.path.join(self._real_folder(parent), name)


def _unpack(packed: str) -> dict[str, dict[str, Any]]:
    """Nothing, if the text is damaged or comes from another reader. zlib has a checksum."""
    try:
        document = json.loads(zlib.decompress(base64.b64decode(packed)))
    except (ValueError, zlib.error):
        return {}
    if document["reader"] != _reader():
        return {}
    return dict(document["readings"])


def _reader() -> str:
    """Other code may read a file in another way, and another user may be unable to read it."""
    digest = hashlib.sha256(repr([os.getuid(), os.getgid(), os.getgroups()]).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()
