"""Write gzip on all cores. zlib-ng's own threaded writer gives other bytes for each number of cores."""

import os
import struct
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from zlib_ng import zlib_ng

# Within 2% of the size that engines reach, at three times their speed.
_LEVEL = 5
_PIECE = 4 << 20
_THREADS = min(os.cpu_count() or 1, 12)
# Deflate, with no name, time or operating system.
_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"
_NO_HEADER = -zlib_ng.MAX_WBITS


def gzipped(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Each piece is compressed by itself and ends on a whole byte, so the pieces join into one stream."""
    yield _HEADER
    checksum = 0
    size = 0
    running: deque[Future[bytes]] = deque()
    with ThreadPoolExecutor(_THREADS) as pool:
        for piece in _pieces(blocks):
            checksum = zlib_ng.crc32(piece, checksum)
            size += len(piece)
            running.append(pool.submit(_deflated, piece))
            if len(running) > _THREADS:
                yield running.popleft().result()
        for result in running:
            yield result.result()
    yield zlib_ng.compress(b"", wbits=_NO_HEADER)
    yield struct.pack("<II", checksum, size % 2**32)


def _pieces(blocks: Iterable[bytes]) -> Iterator[bytearray]:
    piece = bytearray()
    for block in blocks:
        piece += block
        while len(piece) >= _PIECE:
            rest = piece[_PIECE:]
            del piece[_PIECE:]
            yield piece
            piece = rest
    yield piece


def _deflated(piece: bytearray) -> bytes:
    compressor = zlib_ng.compressobj(_LEVEL, wbits=_NO_HEADER)
    return compressor.compress(piece) + compressor.flush(zlib_ng.Z_SYNC_FLUSH)
