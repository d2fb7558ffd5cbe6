"""Give an engine an image, and send it only the layers that it lacks.

An engine has a layer only on top of the same lower ones. It cannot be asked for those, so the tool notes each image
that it has loaded or started from, and looks for the one that shares the most layers.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

from pydantic import ValidationError

from vllm_kiln._util.files import value_sha256, write_atomically
from vllm_kiln._util.tables import Record
from vllm_kiln.engine.archives import NotLoadedError, load, read_saved
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.errors import UnavailableError
from vllm_kiln.oci.archives import ArchivedImage, Blob, docker_archive, oci_layout
from vllm_kiln.oci.images import Configuration, OciImage
from vllm_kiln.oci.layers import Layer
from vllm_kiln.oci.manifests import OCI_LAYER, digest_of
from vllm_kiln.oci.store import LayerStore
from vllm_kiln.oci.tars import file_entries, tar_stream


class _Note(Record):
    """About one image on the engine."""

    id: str
    config_digest: str
    diff_ids: list[str]
    blobs: list[tuple[str, int, str]]
    """The digest, size and media type under which the engine keeps each layer."""


def as_value(engine: Engine, image: Image) -> OciImage:
    """An image of the engine, for layers to be added to it."""
    _note_about(engine, image)
    layers = tuple(Layer(diff_id=diff_id) for diff_id in image.layers)
    architecture = image.platform.removeprefix("linux/")
    return OciImage(architecture, Configuration.model_validate(dict(image.config)), layers)


def config_digest(engine: Engine, image: Image) -> str:
    """The same on every engine. It is the image's id, except in the containerd store."""
    return _note_about(engine, image).config_digest if engine.traits.has_containerd_store else image.id


def can_be_loaded(engine: Engine, image: OciImage, new_layers: Sequence[Layer]) -> bool:
    """Whether the engine or the store has each of `new_layers`, which go on top of `image`."""
    present = len(_blobs_on_engine(engine, image.with_layers(new_layers)))
    lacking = new_layers[max(0, present - len(image.layers)) :]
    return all(map(LayerStore(engine.site.cache).is_intact, lacking))


def load_image(engine: Engine, image: OciImage, tag: str) -> Image:
    """The tag must be made from the image's digest, because an image that has it is taken as it is."""
    return engine.find(tag) or load_new_image(engine, image, tag)


def load_new_image(engine: Engine, image: OciImage, tag: str) -> Image:
    """For a caller that has seen that no image has the tag."""
    store = LayerStore(engine.site.cache)
    blobs = _blobs_on_engine(engine, image)
    blobs += [_stored_blob(store, layer) for layer in image.layers[len(blobs) :]]
    archived = ArchivedImage(image.document, blobs)
    if engine.traits.has_containerd_store:
        members = oci_layout(archived, {"io.containerd.image.name": f"docker.io/{tag}"})
    else:
        members = docker_archive(archived, tag)
    try:
        load(engine, tar_stream(file_entries(members)))
    except NotLoadedError:
        if engine.find(tag):
            engine.untag(tag)
        raise
    loaded = engine.find(tag)
    if loaded is None:
        raise NotLoadedError("it gave no reason")
    _write_note(engine, loaded, image.digest, blobs)
    return loaded


def notes_about_others(engine: Engine, image_ids: Collection[str]) -> list[Path]:
    """The files that are of no use once the engine has only those images."""
    notes = _all_notes(engine)
    return [path for path, note in notes.items() if note is None or note.id not in image_ids]


def _stored_blob(store: LayerStore, layer: Layer) -> Blob:
    if layer.blob is None or not store.blob_path(layer).exists():
        raise UnavailableError(
            f"An image that this build relies on was removed from the engine while it ran ({layer.title}).",
            "Run the command again.",
        )
    path = store.blob_path(layer)
    return Blob(layer.blob, path.stat().st_size, f"{OCI_LAYER}+gzip", path)


def _blobs_on_engine(engine: Engine, image: OciImage) -> list[Blob]:
    """The image's lowest layers, as far as the engine has them."""
    notes = _all_notes(engine)
    shared = {path: _count_shared(note.diff_ids, image.diff_ids) for path, note in notes.items() if note}
    for path in sorted(shared, key=shared.__getitem__, reverse=True):
        note = notes[path]
        if note is None or not shared[path]:
            break
        if engine.has(note.id):
            return [Blob(*blob) for blob in note.blobs[: shared[path]]]
        path.unlink(missing_ok=True)
    return []


def _count_shared(one: Sequence[str], other: Sequence[str]) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))))


def _note_about(engine: Engine, image: Image) -> _Note:
    if note := _read_note(_note_path(engine, image)):
        return note
    if not engine.traits.has_containerd_store:
        return _write_note(engine, image, image.id, [Blob(diff_id, 0) for diff_id in image.layers])
    # This store names layers by their compressed files, and shows those only in an archive.
    archived = read_saved(engine, image)
    return _write_note(engine, image, digest_of(archived.document), archived.layers)


def _write_note(engine: Engine, image: Image, digest: str, blobs: Sequence[Blob]) -> _Note:
    described = [(blob.digest, blob.size, blob.media_type) for blob in blobs]
    note = _Note(id=image.id, config_digest=digest, diff_ids=list(image.layers), blobs=described)
    write_atomically(_note_path(engine, image), note.model_dump_json())
    return note


def _all_notes(engine: Engine) -> dict[Path, _Note | None]:
    return {path: _read_note(path) for path in _notes_folder(engine).glob("*.json")}


def _read_note(path: Path) -> _Note | None:
    with suppress(OSError, ValidationError):
        return _parse_note(path.read_bytes())
    return None


@lru_cache(maxsize=1000)
def _parse_note(content: bytes) -> _Note:
    """Each step of a build reads all the notes."""
    return _Note.model_validate_json(content)


def _note_path(engine: Engine, image: Image) -> Path:
    return _notes_folder(engine) / f"{value_sha256([image.id, image.platform])}.json"


def _notes_folder(engine: Engine) -> Path:
    """One cache may serve several engines, and an engine may change its store."""
    name = value_sha256([engine.address, engine.traits.has_containerd_store])[:12]
    return engine.site.cache.path("engine-images") / name
