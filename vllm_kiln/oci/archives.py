"""The one reader and writer of image archives, as `docker save` writes and `docker load` takes them."""

import hashlib
import json
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_kiln.oci.manifests import OCI_CONFIG, OCI_INDEX, OCI_LAYER, OCI_MANIFEST, OciManifest, descriptor_of
from vllm_kiln.oci.tars import Entry, Readable, blocks_of, read_entries

Members = dict[str, bytes | Path]
_COMPRESSIONS = {b"\x1f\x8b": "+gzip", b"\x28\xb5": "+zstd"}


class IncompleteArchiveError(Exception):
    """The archive lists a file that it does not have."""


@dataclass(frozen=True)
class Blob:
    """A layer's file, as an archive has it."""

    digest: str
    size: int
    media_type: str = OCI_LAYER
    path: Path | None = None
    """None leaves the file out of an archive, for an engine that has it already."""

    @property
    def descriptor(self) -> dict[str, Any]:
        return {"mediaType": self.media_type, "digest": self.digest, "size": self.size}

    def entries(self) -> Iterator[Entry]:
        assert self.path is not None
        with self.path.open("rb") as file:
            yield from read_entries(file)


@dataclass(frozen=True)
class ArchivedImage:
    document: bytes
    """Its configuration file."""
    layers: Sequence[Blob]


def read_archive(stream: Readable, folder: Path | None = None) -> ArchivedImage:
    """Read its first image, in one pass. Only with a `folder` are the layers kept, as files in it."""
    blobs: dict[str, Blob] = {}
    documents: dict[str, bytes] = {}
    links: dict[str, str] = {}
    for header, content in read_entries(stream):
        if content:
            path = folder / f"blob-{len(blobs)}" if folder else None
            blobs[header.name], documents[header.name] = _read_member(content, header.size, path)
        elif header.issym():  # Docker writes a repeated layer as a link.
            links[header.name] = posixpath.normpath(f"{posixpath.dirname(header.name)}/{header.linkname}")
    try:
        listing = json.loads(documents["manifest.json"])[0]
        layers = [blobs[links.get(name, name)] for name in listing["Layers"]]
        return ArchivedImage(documents[listing["Config"]], layers)
    except KeyError as missing:
        raise IncompleteArchiveError(str(missing)) from None


def _read_member(content: Readable, size: int, path: Path | None) -> tuple[Blob, bytes]:
    """Describe the member. Also return its content, if it is JSON."""
    digest = hashlib.sha256()
    start = b""
    document = b""
    with path.open("wb") if path else nullcontext() as copy:
        for block in blocks_of(content):
            start = start or block[:2]
            digest.update(block)
            if start.startswith((b"{", b"[")):
                document += block
            if copy:
                copy.write(block)
    media_type = OCI_LAYER + _COMPRESSIONS.get(start, "")
    return Blob(f"sha256:{digest.hexdigest()}", size, media_type, path), document


def docker_archive(image: ArchivedImage, tag: str) -> Members:
    """For Docker's own store and Podman. They open no layer that they have, so an empty file stands for it."""
    document_name = f"{hashlib.sha256(image.document).hexdigest()}.json"
    layers = {f"layer-{number}.tar": layer.path or b"" for number, layer in enumerate(image.layers)}
    listing = [{"Config": document_name, "RepoTags": [tag], "Layers": list(layers)}]
    return {"manifest.json": json.dumps(listing).encode(), document_name: image.document, **layers}


def oci_layout(image: ArchivedImage, annotations: Mapping[str, str]) -> Members:
    """For the containerd store and BuildKit."""
    manifest = manifest_of(image)
    index = OciManifest.of(OCI_INDEX, manifests=[{**manifest.descriptor, "annotations": dict(annotations)}])
    blobs: Members = {manifest.digest: manifest.content, manifest.config_digest: image.document}
    blobs.update({layer.digest: layer.path for layer in image.layers if layer.path})
    return {
        "oci-layout": b'{"imageLayoutVersion": "1.0.0"}',
        "index.json": index.content,
        **{f"blobs/{digest.replace(':', '/')}": content for digest, content in blobs.items()},
    }


def manifest_of(image: ArchivedImage) -> OciManifest:
    layers = [layer.descriptor for layer in image.layers]
    return OciManifest.of(OCI_MANIFEST, config=descriptor_of(OCI_CONFIG, image.document), layers=layers)
