"""Images as the tar archives of `docker save`: load one, and read from one what the engine does not say."""

import json
import posixpath
import shutil
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

from vllm_kiln._util.files import file_sha256, write_atomically
from vllm_kiln.engine.client import DISK_REMEDY, Engine, Image
from vllm_kiln.engine.transfers import error_in
from vllm_kiln.errors import UnavailableError, UsageError
from vllm_kiln.registry.repository import OCI_INDEX, OCI_MANIFEST, OciManifest

BLOCK = 1 << 20
Descriptor = dict[str, Any]
OCI_CONFIG, OCI_LAYER = "application/vnd.oci.image.config.v1+json", "application/vnd.oci.image.layer.v1.tar"
OCI_LAYOUT = b'{"imageLayoutVersion": "1.0.0"}'
_COMPRESSIONS = {b"\x1f\x8b": "+gzip", b"\x28\xb5": "+zstd"}


@dataclass
class _Saving:
    """The engine's chunks as a stream that reports its progress. tarfile's stream mode takes reads of any size."""

    engine: Engine
    chunks: Iterator[bytes]
    size: int
    done: int = 0

    def read(self, _size: int) -> bytes:
        chunk = next(self.chunks, b"")
        self.done += len(chunk)
        self.engine.site.progress.moved(self.done, self.done / max(self.size, self.done, 1))
        return chunk


def saved(engine: Engine, image: Image, name: str = "") -> tarfile.TarFile:
    """An archive that can be read once, from its start to its end."""
    stream: Any = _Saving(engine, engine.api.get_image(name or image.id, BLOCK), image.size)
    return tarfile.open(fileobj=stream, mode="r|", bufsize=BLOCK)


def unpack_saved(engine: Engine, image: Image, folder: Path) -> tuple[dict[str, Any], list[Path]]:
    """Return its configuration, and a file for each layer, which may be compressed."""
    files, links = dict[str, Path](), dict[str, str]()
    with saved(engine, image) as archive:
        for member in archive:
            if member.isfile():
                files[member.name] = folder / f"saved-{len(files)}"
                with files[member.name].open("wb") as file:
                    shutil.copyfileobj(opened(archive, member), file, BLOCK)
            elif member.issym():  # The engine writes a repeated layer as a link.
                links[member.name] = posixpath.normpath(f"{posixpath.dirname(member.name)}/{member.linkname}")
    listing = json.loads(files["manifest.json"].read_bytes())[0]
    return json.loads(files[listing["Config"]].read_bytes()), [
        files[links.get(it, it)] for it in listing["Layers"]
    ]


def save_images(engine: Engine, names: Sequence[str], target: Path) -> None:
    """The SDK saves only one at a time, which would repeat the layers that they share."""
    response = engine.api._get(
        engine.api._url("/images/get"), params={"names": names}, stream=True, timeout=None
    )
    engine.api._raise_for_status(response)
    with target.open("wb") as file:
        file.writelines(response.iter_content(BLOCK))


def load_images(engine: Engine, path: Path) -> None:
    if reason := next(filter(None, map(error_in, _loading(engine, path))), ""):
        raise UnavailableError(f"The engine did not take the archive's images: {reason}", DISK_REMEDY)


def _loading(engine: Engine, path: Path) -> list[dict[str, Any]]:
    with path.open("rb") as archive:
        return list(engine.api.load_image(archive) or ())


def load_image(engine: Engine, path: Path) -> Image:
    events = _loading(engine, path)
    lines = [it["stream"] for it in events if it.get("stream", "").startswith("Loaded image")]
    names = [name for line in lines for name in line.split()[-1].split(",")]
    loaded = {image.id: image for image in filter(None, map(engine.find, names))}
    if len(loaded) != 1:
        reason = next(filter(None, map(error_in, events)), f"it holds {len(loaded)} images")
        raise UsageError(
            f"{path} cannot be the base: {reason}.",
            "Give a file that `docker save` wrote for one image, or `docker load` it and give an image's name.",
        )
    return loaded.popitem()[1]


def config_digest(engine: Engine, image: Image) -> str:
    """The same on every engine. It is the image's id, except in the containerd store."""
    if not engine.traits.has_containerd_store:
        return image.id
    memo = engine.site.cache.folder("configs") / f"{image.id.removeprefix('sha256:')}.{image.platform[6:]}"
    if not memo.exists():
        with saved(engine, image) as archive:
            member = next(it for it in archive if it.name == "manifest.json")
            write_atomically(memo, f"sha256:{json.load(opened(archive, member))[0]['Config'][-64:]}")
    return memo.read_text()


def bytes_added(engine: Engine, image: Image, parent: Image) -> int:
    """As Docker's own store counts them. The others add disk blocks or tar headers."""
    if engine.traits.has_dockers_own_store:
        return image.size - parent.size
    sizes: dict[str, int] = {}
    with saved(engine, image) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            if member.name == "manifest.json":
                layers = json.load(opened(archive, member))[0]["Layers"]
                continue
            with (
                suppress(tarfile.TarError),
                tarfile.open(fileobj=opened(archive, member), mode="r|*") as layer,
            ):
                sizes[member.name] = sum(entry.size for entry in layer)
    return sum(sizes.get(name, 0) for name in layers[len(parent.layers) :])


def as_oci_layout(engine: Engine, image: Image) -> str:
    """Write an image that no registry has where a builder can be sent it, and return it as a build context."""
    cache = engine.site.cache
    layout = cache.folder("layouts") / image.id.removeprefix("sha256:")
    if not layout.exists():
        with cache.scratch() as scratch, cache.filling(layout) as folder:
            with (scratch / "saved.tar").open("wb") as file:
                file.writelines(engine.api.get_image(image.id))
            _write_layout(scratch / "saved.tar", folder)
    (manifest,) = json.loads((layout / "index.json").read_bytes())["manifests"]
    return f"oci-layout://{layout}@{manifest['digest']}"


def _write_layout(path: Path, layout: Path) -> None:
    blobs = layout / "blobs/sha256"
    blobs.mkdir(parents=True)
    with tarfile.open(path) as archive:

        def store(member: str, media_type: str) -> Descriptor:
            with (blobs / "new").open("wb") as target:
                shutil.copyfileobj(opened(archive, member), target)
            descriptor = described(blobs / "new", media_type)
            (blobs / "new").rename(blobs / descriptor["digest"].removeprefix("sha256:"))
            return descriptor

        (listing,) = json.load(opened(archive, "manifest.json"))
        manifest = OciManifest.of(
            OCI_MANIFEST,
            config=store(listing["Config"], OCI_CONFIG),
            layers=[store(layer, OCI_LAYER) for layer in listing["Layers"]],
        )
    (blobs / manifest.digest.removeprefix("sha256:")).write_bytes(manifest.content)
    (layout / "index.json").write_bytes(OciManifest.of(OCI_INDEX, manifests=[manifest.descriptor]).content)
    (layout / "oci-layout").write_bytes(OCI_LAYOUT)


def compression_of(path: Path) -> str:
    """As the end of a media type."""
    with path.open("rb") as start:
        return _COMPRESSIONS.get(start.read(2), "")


def described(path: Path, media_type: str) -> Descriptor:
    media_type += compression_of(path)
    return {"mediaType": media_type, "digest": f"sha256:{file_sha256(path)}", "size": path.stat().st_size}


def opened(archive: tarfile.TarFile, member: str | tarfile.TarInfo) -> IO[bytes]:
    return cast(IO[bytes], archive.extractfile(member))
