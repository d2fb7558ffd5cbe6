"""Write and read tar files as streams, so that none has to fit in memory or on disk."""

import errno
import io
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any, Protocol, cast

BLOCK = 1 << 20
FILE_TIME = 1_500_000_000
"""No file that the tool writes is later. It is a constant, so that a layer stays the same between commits."""
# tarfile copies its whole buffer for each header that it reads, so a larger one is slower.
_READ_BUFFER = 1 << 16


class Readable(Protocol):
    def read(self, size: int = -1, /) -> bytes: ...


Entry = tuple[tarfile.TarInfo, Readable | None]
"""A header, with its content if it is a regular file's. The content can be read until the next entry is taken."""


def tar_stream(entries: Iterable[Entry]) -> Iterator[bytes]:
    for header, content in entries:
        yield header.tobuf(tarfile.PAX_FORMAT)
        if content:
            yield from _whole_content(header, content)
            if padding := -header.size % tarfile.BLOCKSIZE:
                yield bytes(padding)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _whole_content(header: tarfile.TarInfo, content: Readable) -> Iterator[bytes]:
    size = 0
    for block in blocks_of(content):
        size += len(block)
        yield block
    if size != header.size:
        raise OSError(errno.EIO, "its size changed while it was read", header.name)


def blocks_of(content: Readable) -> Iterator[bytes]:
    return iter(partial(content.read, BLOCK), b"")


def file_header(name: str, size: int, mode: int = 0o644) -> tarfile.TarInfo:
    header = tarfile.TarInfo(name)
    header.size = size
    header.mode = mode
    header.mtime = FILE_TIME
    return header


def folder_header(name: str) -> tarfile.TarInfo:
    header = file_header(name, 0, 0o755)
    header.type = tarfile.DIRTYPE
    return header


def file_entries(files: Mapping[str, bytes | Path]) -> Iterator[Entry]:
    for name, content in files.items():
        if isinstance(content, bytes):
            yield file_header(name, len(content)), io.BytesIO(content)
        else:
            with content.open("rb") as stream:
                yield file_header(name, content.stat().st_size), stream


def read_entries(stream: Readable) -> Iterator[Entry]:
    """The entries of a tar file, which may be compressed."""
    with tarfile.open(fileobj=cast(IO[bytes], stream), mode="r|*", bufsize=_READ_BUFFER) as archive:
        for header in archive:
            yield header, archive.extractfile(header) if header.isfile() else None


def as_file(chunks: Iterable[bytes]) -> Readable:
    return io.BufferedReader(_Chunks(iter(chunks)), _READ_BUFFER)


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            self._unread = memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._unread))
        buffer[:count] = self._unread[:count]
        self._unread = self._unread[count:]
        return count
