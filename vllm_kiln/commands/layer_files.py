"""Read the files in which two images differ, for `diff`. A layer that both have is never opened."""

import hashlib
import io
import re
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from vllm_kiln.engine.archives import read_saved
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.oci.images import timestamp
from vllm_kiln.oci.layers import Layer
from vllm_kiln.oci.manifests import Descriptor
from vllm_kiln.oci.store import LayerStore
from vllm_kiln.oci.tars import Entry, Readable, blocks_of, read_entries
from vllm_kiln.registry import limits
from vllm_kiln.registry.repository import Repository

QUICK_BYTES = 300_000_000
"""As much as can be unpacked and hashed in a few seconds."""
_USUAL_COMPRESSION = 3
# The step that writes an image's records is its last. A builder may put a few small layers above it.
_LAYERS_WITH_RECORDS = 4
_LARGEST_RECORD = 16 << 20


class UnreadableLayerError(Exception):
    """It is damaged, too large, or compressed in a way that Python cannot read."""


@dataclass(frozen=True)
class ImageLayer:
    diff_id: str
    step: str
    """The step that made it. It is empty if the image's history does not tell."""
    size: int = 0
    entries: Callable[[], Iterator[Entry]] | None = None
    """None if it cannot be had quickly."""


@dataclass(frozen=True)
class LayerFiles:
    a: dict[str, str]
    b: dict[str, str]
    """What the layers that only this image has say of each path."""
    unread_steps: list[str]


def layers_on_engine(engine: Engine, image: Image) -> list[ImageLayer]:
    """The engine hands out only whole images, so the layers come from the store."""
    titles = [entry["CreatedBy"] for entry in reversed(engine.api.history(image.id) or ())]
    return _from_store(_with_steps(image.layers, titles), LayerStore(engine.site.cache))


def layers_saved(
    engine: Engine, image: Image, layers: Sequence[ImageLayer], folder: Path
) -> list[ImageLayer]:
    """This writes the whole image into `folder`, which can take minutes."""
    blobs = read_saved(engine, image, folder).layers
    return [replace(layer, entries=blob.entries) for layer, blob in zip(layers, blobs, strict=True)]


def layers_in_registry(
    repository: Repository, blobs: Sequence[Descriptor], diff_ids: Sequence[str], titles: Sequence[str]
) -> list[ImageLayer]:
    layers = []
    for layer, blob in zip(_with_steps(diff_ids, titles), blobs, strict=False):
        entries = partial(_downloaded, repository, blob) if blob.size <= limits.BLOB_BYTES else None
        layers.append(replace(layer, size=blob.size * _USUAL_COMPRESSION, entries=entries))
    return _from_store(layers, LayerStore(repository.site.cache))


def _with_steps(diff_ids: Sequence[str], titles: Sequence[str]) -> list[ImageLayer]:
    """In our images each layer has one title, such as `dependencies: torch`. A builder's history has more entries."""
    if len(titles) != len(diff_ids):
        titles = [""] * len(diff_ids)
    return [
        ImageLayer(diff_id, title.partition(":")[0]) for diff_id, title in zip(diff_ids, titles, strict=True)
    ]


def _from_store(layers: Sequence[ImageLayer], store: LayerStore) -> list[ImageLayer]:
    stored = store.layers({layer.diff_id for layer in layers})
    found = []
    for layer in layers:
        own = stored.get(layer.diff_id)
        if own and own.blob and store.blob_path(own).is_file():
            layer = replace(layer, size=own.file_bytes, entries=partial(_stored, store, own))
        found.append(layer)
    return found


def _stored(store: LayerStore, layer: Layer) -> Iterator[Entry]:
    if not store.is_intact(layer):
        raise UnreadableLayerError
    with store.blob_path(layer).open("rb") as blob:
        yield from read_entries(blob)


def _downloaded(repository: Repository, blob: Descriptor) -> Iterator[Entry]:
    unpacked_bytes = 0
    for header, content in read_entries(io.BytesIO(repository.blob(blob))):
        unpacked_bytes += header.size + tarfile.BLOCKSIZE
        if unpacked_bytes > QUICK_BYTES:  # A small download can unpack to any size.
            raise UnreadableLayerError
        yield header, content


_UNREADABLE = (UnreadableLayerError, tarfile.TarError, zlib.error, EOFError)


def record_in(layers: Sequence[ImageLayer], path: str) -> bytes | None:
    """A file that the build's last step wrote."""
    for layer in layers[::-1][:_LAYERS_WITH_RECORDS]:
        if layer.entries is None or layer.size > QUICK_BYTES:
            return None
        try:
            for header, content in layer.entries():
                if content and _path_of(header.name) == path:
                    return content.read(_LARGEST_RECORD)
        except _UNREADABLE:
            return None
    return None


def lacking_in(other: Sequence[ImageLayer], layers: Sequence[ImageLayer]) -> list[ImageLayer]:
    diff_ids = {layer.diff_id for layer in other}
    return [layer for layer in layers if layer.diff_id not in diff_ids]


def differing_files(a: Sequence[ImageLayer], b: Sequence[ImageLayer], most_bytes: float) -> LayerFiles:
    """A step is read on both sides or on neither, or its files would seem to be added or removed.

    The steps are read from the top, because a team's own changes are there.
    """
    only_in_a = lacking_in(b, a)
    only_in_b = lacking_in(a, b)
    top_first = [*reversed(only_in_b), *reversed(only_in_a)]
    has_steps = all(layer.step for layer in top_first)
    by_step: dict[str, list[ImageLayer]] = {}
    for layer in top_first:
        by_step.setdefault(layer.step if has_steps else "", []).append(layer)

    read: dict[str, dict[str, str]] = {}
    unread_steps = []
    for step, layers in by_step.items():
        size = sum(layer.size for layer in layers)
        files = _files_of_each(layers) if size <= most_bytes else None
        if files is None:
            unread_steps.append(step)
        else:
            read |= files
            most_bytes -= size
    return LayerFiles(_stacked(only_in_a, read), _stacked(only_in_b, read), unread_steps)


def _files_of_each(layers: Sequence[ImageLayer]) -> dict[str, dict[str, str]] | None:
    readers = {layer.diff_id: layer.entries for layer in layers if layer.entries}
    if any(layer.diff_id not in readers for layer in layers):
        return None
    try:
        return {diff_id: dict(_files(entries())) for diff_id, entries in readers.items()}
    except _UNREADABLE:
        return None


def _stacked(layers: Sequence[ImageLayer], read: dict[str, dict[str, str]]) -> dict[str, str]:
    files: dict[str, str] = {}
    for layer in layers:
        files |= read.get(layer.diff_id, {})
    return files


def _files(entries: Iterator[Entry]) -> Iterator[tuple[str, str]]:
    for header, content in entries:
        name, is_removed = re.subn(r"(^|/)\.wh\.(?!\.wh\.)", r"\1", header.name)
        yield _path_of(name), "removed" if is_removed else _described(header, content)


def _path_of(name: str) -> str:
    return f"/{name.removeprefix('./').lstrip('/')}"


def _described(header: tarfile.TarInfo, content: Readable | None) -> str:
    if content:
        digest = hashlib.sha256()
        for block in blocks_of(content):
            digest.update(block)
        what = digest.hexdigest()[:12]
    else:
        what = f"link to {header.linkname}" if header.linkname else "folder"
    return f"{what} {header.mode:o} {header.uid}:{header.gid} {timestamp(header.mtime)}"
