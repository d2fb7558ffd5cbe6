"""Whole images in and out of an engine, for what its API does not tell or take in any other way."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from vllm_kiln.engine.client import DISK_REMEDY, PARTIAL_IMAGE_REMEDY, Engine, Image
from vllm_kiln.engine.transfers import error_in
from vllm_kiln.errors import UnavailableError, UsageError
from vllm_kiln.oci.archives import ArchivedImage, IncompleteArchiveError, oci_layout, read_archive
from vllm_kiln.oci.tars import BLOCK, Readable, as_file, blocks_of

# The containerd store reports this failure as an ordinary line, and keeps the image's name.
_NOT_UNPACKED = "Error unpacking image"


class NotLoadedError(UnavailableError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"The engine did not take the image: {reason}", DISK_REMEDY)
        self.reason = reason


def saved(engine: Engine, image: Image, name: str = "") -> Readable:
    """What `docker save` writes."""

    def with_progress() -> Iterator[bytes]:
        done = 0
        for chunk in engine.api.get_image(name or image.id, BLOCK):
            done += len(chunk)
            engine.site.progress.moved(done, done / max(image.size, done, 1))
            yield chunk

    return as_file(with_progress())


def read_saved(engine: Engine, image: Image, folder: Path | None = None) -> ArchivedImage:
    """Only with a `folder` are the layers kept, as files in it."""
    try:
        return read_archive(saved(engine, image), folder)
    except IncompleteArchiveError as missing:
        problem = f"The engine has only a part of {image.reference}: it lacks {missing}."
        raise UnavailableError(problem, PARTIAL_IMAGE_REMEDY) from None


def save_images(engine: Engine, names: Sequence[str], target: Path) -> None:
    """The SDK saves only one at a time, which would repeat the layers that they share."""
    url = engine.api._url("/images/get")
    response = engine.api._get(url, params={"names": names}, stream=True, timeout=None)
    engine.api._raise_for_status(response)
    with target.open("wb") as file:
        file.writelines(response.iter_content(BLOCK))


def load(engine: Engine, archive: Iterable[bytes]) -> list[str]:
    """Return the names, or the ids, of the images that it had."""
    names = []
    for event in engine.api.load_image(archive) or ():
        line = event.get("stream", "")
        if error_in(event) or _NOT_UNPACKED in line:
            raise NotLoadedError(error_in(event) or line.strip())
        if line.startswith("Loaded image"):
            names += line.split()[-1].split(",")
    return names


def load_file(engine: Engine, path: Path) -> list[str]:
    with path.open("rb") as archive:
        return load(engine, blocks_of(archive))


def load_base(engine: Engine, path: Path) -> Image:
    remedy = (
        "Give a file that `docker save` wrote for one image, or `docker load` it and give an image's name."
    )
    try:
        names = load_file(engine, path)
    except NotLoadedError as error:
        if "no space left" in error.reason.lower():
            raise
        raise UsageError(f"{path} cannot be the base: {error.reason}.", remedy) from None
    loaded = {image.id: image for image in filter(None, map(engine.find, names))}
    if len(loaded) != 1:
        raise UsageError(f"{path} cannot be the base: it contains {len(loaded)} images.", remedy)
    return loaded.popitem()[1]


def bytes_added(engine: Engine, image: Image, parent: Image) -> int:
    """The sum of the files' sizes, as Docker's own store counts it. The others add disk blocks or tar headers."""
    if engine.traits.has_dockers_own_store:
        return image.size - parent.size
    with engine.site.cache.scratch() as folder:
        added = read_saved(engine, image, folder).layers[len(parent.layers) :]
        return sum(header.size for layer in added for header, _ in layer.entries())


def as_oci_layout(engine: Engine, image: Image) -> str:
    """Write an image that no registry has where a builder can be sent it, and return it as a build context."""
    cache = engine.site.cache
    layout = cache.folder("layouts") / image.id.removeprefix("sha256:")
    if not layout.exists():
        with cache.scratch() as scratch, cache.filling(layout) as folder:
            (folder / "blobs/sha256").mkdir(parents=True)
            for name, content in oci_layout(read_saved(engine, image, scratch), {}).items():
                if isinstance(content, bytes):
                    (folder / name).write_bytes(content)
                else:
                    content.replace(folder / name)
    (manifest,) = json.loads((layout / "index.json").read_bytes())["manifests"]
    return f"oci-layout://{layout}@{manifest['digest']}"
