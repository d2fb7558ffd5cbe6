"""The one writer of layers. What it writes says nothing of when or where that was, so images are reproducible."""

import hashlib
import re
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

from pydantic import Field

from vllm_kiln._util.tables import Record
from vllm_kiln.oci.compression import gzipped
from vllm_kiln.oci.tars import FILE_TIME, Entry, tar_stream

Digest = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]
WHITEOUT = ".wh."
"""A layer removes a file of the layers below by an empty file that has this before its name."""
# Engines set their own attributes on files, and those differ from one host to the next.
_LASTING_ATTRIBUTE = re.compile(r"SCHILY\.xattr\.(?!user\.(fuse)?overlay|trusted\.overlay|security\.selinux)")


class Layer(Record):
    diff_id: Digest
    """The hash of its tar file, by which an image's configuration names it."""
    blob: Digest | None = None
    """The hash of its compressed file in the store. A base's layers are only on the engine, and have none."""
    file_bytes: int = 0
    """The sum of its files' sizes."""
    title: str = "the base image"
    """What `docker history` shows for it."""


def write_layer(entries: Iterable[Entry], target: Path, title: str) -> Layer:
    """Write the entries in their order, compressed with gzip."""
    plain_hash = hashlib.sha256()
    compressed_hash = hashlib.sha256()
    file_bytes = 0

    def timeless_entries() -> Iterator[Entry]:
        nonlocal file_bytes
        for header, content in entries:
            _make_timeless(header)
            file_bytes += header.size
            yield header, content

    def plain_blocks() -> Iterator[bytes]:
        for block in tar_stream(timeless_entries()):
            plain_hash.update(block)
            yield block

    with target.open("wb") as file:
        for block in gzipped(plain_blocks()):
            compressed_hash.update(block)
            file.write(block)
    return Layer(
        diff_id=f"sha256:{plain_hash.hexdigest()}",
        blob=f"sha256:{compressed_hash.hexdigest()}",
        file_bytes=file_bytes,
        title=title,
    )


def _make_timeless(header: tarfile.TarInfo) -> None:
    """An earlier time stays. It came with a package, or is a Python file's, which its bytecode records."""
    header.mtime = min(int(header.mtime), FILE_TIME)
    header.uname = ""
    header.gname = ""
    attributes = sorted(header.pax_headers.items())
    header.pax_headers = {name: value for name, value in attributes if _LASTING_ATTRIBUTE.match(name)}
