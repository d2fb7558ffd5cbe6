"""Put an image together from tar files, with nothing in it that tells when or where they were made."""

import gzip
import hashlib
import io
import json
import posixpath
import re
import shutil
import struct
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from vllm_kiln._util.files import file_sha256
from vllm_kiln.engine.archives import (
    BLOCK,
    OCI_CONFIG,
    OCI_LAYER,
    OCI_LAYOUT,
    Descriptor,
    compression_of,
    described,
    opened,
)
from vllm_kiln.engine.client import DISK_REMEDY, Engine, Image
from vllm_kiln.engine.transfers import error_in
from vllm_kiln.errors import UnavailableError
from vllm_kiln.registry.repository import OCI_INDEX, OCI_MANIFEST, OciManifest

FILE_TIME = 1_500_000_000
"""No file is later. It is a constant, so that a layer stays the same from one commit to the next."""
_Archive = tuple[dict[str, bytes | Path], list[Descriptor]]
"""Its members, and the layers of its image."""
_BYTECODE = re.compile(r"(.*)__pycache__/([^./]+)\.[^/]+\.pyc")
# Bytecode starts with a magic number, flags, and the time of its source.
_FLAGS_AND_TIME, _AFTER_MAGIC = struct.Struct("<II"), 4
_LASTING_ATTRIBUTE = re.compile(r"SCHILY\.xattr\.(?!user\.(fuse)?overlay|trusted\.overlay|security\.selinux)")


def write_timeless(
    source: Path, target: Path, latest: int = FILE_TIME, leaves_out: Callable[[str], object] = lambda _: False
) -> str:
    """Copy a layer with fixed times, and return its digest.

    Python trusts bytecode that has the time and size of its source. So a source gets a time made from its content,
    and the bytecode that was made from it follows.
    """
    with tarfile.open(source) as layer, tarfile.open(target, "w", format=tarfile.PAX_FORMAT) as copy:
        sources = {
            it.name: (int(it.mtime), FILE_TIME - zlib.crc32(opened(layer, it).read()) % (FILE_TIME // 3))
            for it in layer
            if it.isfile() and it.name.endswith(".py") and it.mtime > FILE_TIME
        }
        for member in (it for it in layer if not leaves_out(it.name)):
            content = opened(layer, member) if member.isfile() else None
            compiled = _BYTECODE.fullmatch(member.name)
            if content and compiled and (times := sources.get(f"{compiled[1]}{compiled[2]}.py")):
                content = io.BytesIO(_with_source_time(content.read(), *times))
            if (name := member.linkname if member.islnk() else member.name) in sources:
                member.mtime = sources[name][1]
            else:
                member.mtime = min(int(member.mtime), FILE_TIME if name.endswith(".py") else latest)
            member.uname = member.gname = ""
            member.pax_headers = {k: v for k, v in member.pax_headers.items() if _LASTING_ATTRIBUTE.match(k)}
            copy.addfile(member, content)
    return f"sha256:{file_sha256(target)}"


def _with_source_time(bytecode: bytes, old: int, new: int) -> bytes:
    if not bytecode.startswith(_FLAGS_AND_TIME.pack(0, old), _AFTER_MAGIC):
        return bytecode
    rest = bytecode[_AFTER_MAGIC + _FLAGS_AND_TIME.size :]
    return bytecode[:_AFTER_MAGIC] + _FLAGS_AND_TIME.pack(0, new) + rest


def load_assembled(
    engine: Engine, config: Mapping[str, Any], held: Sequence[Descriptor], files: Sequence[Path], tag: str
) -> tuple[Image, list[Descriptor]]:
    """`files` lie above the layers that the engine has `held` since an earlier call. Both are returned for the next."""
    content = json.dumps(config, sort_keys=True, separators=(",", ":")).encode()
    archive_of = _oci_archive if engine.traits.has_containerd_store else _docker_archive
    members, layers = archive_of(content, held, files, tag)
    reason = next(filter(None, map(error_in, list(engine.api.load_image(_tar_stream(members)) or ()))), "")
    if not reason and (image := engine.find(tag)):
        return image, layers
    raise UnavailableError(f"The engine did not take {tag}: {reason or 'it gave no reason'}", DISK_REMEDY)


def _docker_archive(config: bytes, held: Sequence[Descriptor], files: Sequence[Path], tag: str) -> _Archive:
    """The engine does not read a layer that it has, so an empty file stands for it."""
    config_name, digests = (
        f"{hashlib.sha256(config).hexdigest()}.json",
        json.loads(config)["rootfs"]["diff_ids"],
    )
    names = [f"{digest.removeprefix('sha256:')}.tar" for digest in digests]
    listing = [{"Config": config_name, "RepoTags": [tag], "Layers": names}]
    members: dict[str, bytes | Path] = {"manifest.json": json.dumps(listing).encode(), config_name: config}
    members |= dict.fromkeys(names, b"") | dict(zip(names[len(held) :], files, strict=True))
    return members, [{"digest": it} for it in digests]


def _oci_archive(config: bytes, held: Sequence[Descriptor], files: Sequence[Path], tag: str) -> _Archive:
    """The containerd store pushes a layer as it got it, so it must get it compressed."""
    with ThreadPoolExecutor() as pool:
        blobs = list(pool.map(_compressed, files))
    layers = [*held, *(described(it, OCI_LAYER) for it in blobs)]
    about = {
        "mediaType": OCI_CONFIG,
        "digest": f"sha256:{hashlib.sha256(config).hexdigest()}",
        "size": len(config),
    }
    manifest = OciManifest.of(OCI_MANIFEST, config=about, layers=layers)
    named = {**manifest.descriptor, "annotations": {"io.containerd.image.name": f"docker.io/{tag}"}}
    contents: dict[Any, bytes | Path] = {about["digest"]: config, manifest.digest: manifest.content}
    contents |= {layer["digest"]: it for layer, it in zip(layers[len(held) :], blobs, strict=True)}
    members = {f"blobs/{digest.replace(':', '/')}": it for digest, it in contents.items()}
    index = OciManifest.of(OCI_INDEX, manifests=[named]).content
    return {"oci-layout": OCI_LAYOUT, "index.json": index, **members}, layers


def _compressed(layer: Path) -> Path:
    if compression_of(layer):
        return layer
    # At the level that engines use, and with no name or time.
    with (
        layer.open("rb") as plain,
        tempfile.NamedTemporaryFile(dir=layer.parent, delete=False) as file,
        gzip.GzipFile("", "wb", 6, file, 0) as compressed,
    ):
        shutil.copyfileobj(plain, compressed, BLOCK)
    return Path(file.name)


def _tar_stream(files: Mapping[str, bytes | Path]) -> Iterator[bytes]:
    for name, content in files.items():
        entry = tarfile.TarInfo(posixpath.normpath(name))
        entry.size = len(content) if isinstance(content, bytes) else content.stat().st_size
        yield entry.tobuf()
        with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as stream:
            yield from iter(partial(stream.read, BLOCK), b"")
        if padding := -entry.size % tarfile.BLOCKSIZE:
            yield bytes(padding)
    yield bytes(2 * tarfile.BLOCKSIZE)
