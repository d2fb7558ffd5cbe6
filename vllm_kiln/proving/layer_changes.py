"""Answer questions about an image from its small layers in the store, which is much faster than a container.

Each function returns None when the store cannot tell. The caller then asks the image itself.
"""

import hashlib
import posixpath
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import zip_longest

from vllm_kiln.oci.layers import WHITEOUT, Layer
from vllm_kiln.oci.store import LayerStore
from vllm_kiln.oci.tars import read_entries

# More than this takes about as long to unpack as the audit takes to read everything.
_MOST_BYTES = 64_000_000
_RECORDS = "/opt/kiln"
_EMPTIES_ITS_FOLDER = f"{WHITEOUT}{WHITEOUT}.opq"


@dataclass(frozen=True)
class _Entry:
    is_folder: bool
    identity: tuple[object, ...]
    """Equal for two entries that give the same file."""
    record: bytes | None = None
    """The content, if it is one of the build's records."""


@dataclass
class Changes:
    """The paths that may differ between two images."""

    folders: set[str] = field(default_factory=set)
    """Only the folder itself: its mode, its owner, or that it is a folder at all."""
    trees: set[str] = field(default_factory=set)
    """The path, and all that is under it."""


def changes_between(store: LayerStore, old: Sequence[str], new: Sequence[str]) -> Changes | None:
    """`old` and `new` are the diff ids of two images.

    The layers are paired in their order, and a layer that has no partner is paired with an empty one. If both layers
    of every pair do the same to a path and to its parents, the path is the same in both images.
    """
    pairs = list(_differing_pairs(old, new))
    diff_ids = {diff_id for pair in pairs for diff_id in pair if diff_id}
    layers = store.layers(diff_ids)
    if layers.keys() != diff_ids or sum(layer.file_bytes for layer in layers.values()) > _MOST_BYTES:
        return None
    contents: dict[str, Mapping[str, _Entry]] = {"": {}}
    for diff_id, layer in layers.items():
        entries = _read_layer(store, layer)
        if entries is None:
            return None
        contents[diff_id] = entries

    changes = Changes()
    for old_id, new_id in pairs:
        _add_differences(changes, contents[old_id], contents[new_id])
        _add_differences(changes, contents[new_id], contents[old_id])
    return changes


def stored_record(store: LayerStore, diff_ids: Sequence[str], path: str) -> bytes | None:
    """A file directly in /opt/kiln."""
    layers = store.layers(diff_ids)
    for diff_id in reversed(diff_ids):
        layer = layers.get(diff_id)
        if layer is None or layer.file_bytes > _MOST_BYTES:
            return None
        entries = _read_layer(store, layer)
        if entries is None:
            return None
        if path in entries:
            return entries[path].record
        replaced = [_replaced_path(name) for name, entry in entries.items() if not entry.is_folder]
        if any(f"{path}/".startswith(f"{tree.rstrip('/')}/") for tree in replaced):
            return None
    return None


def _differing_pairs(old: Sequence[str], new: Sequence[str]) -> Iterator[tuple[str, str]]:
    for kind, old_start, old_end, new_start, new_end in SequenceMatcher(None, old, new).get_opcodes():
        if kind != "equal":
            # From the top, because the patches and the plugin come last in both.
            yield from zip_longest(old[old_start:old_end][::-1], new[new_start:new_end][::-1], fillvalue="")


def _add_differences(changes: Changes, layer: Mapping[str, _Entry], partner: Mapping[str, _Entry]) -> None:
    for path, entry in layer.items():
        if partner.get(path) == entry:
            continue
        if entry.is_folder:
            changes.folders.add(path)
        else:
            changes.trees.add(_replaced_path(path))


def _replaced_path(path: str) -> str:
    """What an entry that is no folder takes the place of."""
    folder, name = posixpath.split(path)
    if name == _EMPTIES_ITS_FOLDER:
        return folder
    return posixpath.join(folder, name.removeprefix(WHITEOUT))


@lru_cache(maxsize=8)
def _read_layer(store: LayerStore, layer: Layer) -> Mapping[str, _Entry] | None:
    """Its entries by path. None if it is damaged, or if engines may differ in what they make of it."""
    if not store.is_intact(layer):
        return None
    entries = {"/": _Entry(True, ())}
    with store.blob_path(layer).open("rb") as blob:
        for header, stream in read_entries(blob):
            path = _absolute(header.name)
            # Where the layer lacks a parent, the path may lead through a link of a lower layer.
            parent = entries.get(posixpath.dirname(path))
            if path in entries or parent is None or not parent.is_folder:
                return None
            if not header.islnk():
                entries[path] = _describe(path, header, stream.read() if stream else None)
            elif _absolute(header.linkname) in entries:
                entries[path] = entries[_absolute(header.linkname)]
            else:
                return None
    del entries["/"]
    return entries


def _describe(path: str, header: tarfile.TarInfo, content: bytes | None) -> _Entry:
    identity = (
        header.type,
        header.mode,
        header.uid,
        header.gid,
        header.mtime,  # Bytecode is valid only for a source of one time.
        header.linkname,
        header.devmajor,
        header.devminor,
        tuple(sorted(header.pax_headers.items())),
        hashlib.sha256(content or b"").digest(),
    )
    is_record = posixpath.dirname(path) == _RECORDS
    return _Entry(header.isdir(), identity, content if is_record else None)


def _absolute(name: str) -> str:
    return posixpath.normpath(f"/{name.lstrip('/')}")
