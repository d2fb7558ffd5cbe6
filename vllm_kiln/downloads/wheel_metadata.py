"""Read the METADATA of a wheel on an index, and download as little of the wheel as its server allows."""

import io
import re
import zipfile
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any

import requests

from vllm_kiln._util.files import write_atomically
from vllm_kiln.downloads.indexes import OfferedFile
from vllm_kiln.downloads.store import ARCHIVE_ERRORS, TIMEOUT, Store, explaining_failures
from vllm_kiln.errors import UnavailableError

_METADATA = re.compile(r"[^/]+\.dist-info/METADATA")
_SMALLEST_REQUEST = 32 * 1024


def offered_metadata(wheel: OfferedFile, store: Store) -> str:
    if not wheel.sha256:
        return _read(wheel, store).decode(errors="replace")
    cached = store.site.cache.folder("metadata") / wheel.sha256
    if not cached.exists():
        write_atomically(cached, _read(wheel, store).decode(errors="replace"))
    return cached.read_text(encoding="utf-8")


def _read(wheel: OfferedFile, store: Store) -> bytes:
    if wheel.has_metadata:
        with store.get(f"{wheel.address}.metadata", tolerated=(403, 404)) as response:
            if response.ok:
                return response.content
    try:
        return _read_from_wheel(wheel.address, store)
    except (*ARCHIVE_ERRORS, StopIteration):
        raise UnavailableError(
            f"{wheel.address} is not a wheel.",
            "The mirror contains a damaged file. Use another mirror, or choose another version.",
        ) from None


def _read_from_wheel(address: str, store: Store) -> bytes:
    if "://" not in address:
        return _metadata_in(Path(address))
    with explaining_failures(address), _request_range(address, 0, 0, store) as response:
        if response.status_code == HTTPStatus.PARTIAL_CONTENT:
            size = int(response.headers["Content-Range"].rpartition("/")[2])
            return _metadata_in(io.BufferedReader(_RemoteFile(address, size, store), _SMALLEST_REQUEST))
        # This server ignores ranges, and is sending the whole wheel.
        with store.site.cache.scratch() as folder, (folder / "wheel").open("w+b") as whole:
            whole.writelines(response.iter_content(1 << 20))
            return _metadata_in(whole)


def _metadata_in(wheel: Path | IO[bytes]) -> bytes:
    with zipfile.ZipFile(wheel) as archive:
        return archive.read(next(filter(_METADATA.fullmatch, archive.namelist())))


def _request_range(address: str, first: int, last: int, store: Store) -> requests.Response:
    headers = {"Range": f"bytes={first}-{last}", "Accept-Encoding": "identity"}
    response = store.session.get(address, headers=headers, stream=True, timeout=TIMEOUT)
    if response.status_code != HTTPStatus.OK:
        _ = response.content  # A connection is used again only after its answer was read.
    response.raise_for_status()
    return response


class _RemoteFile(io.RawIOBase):
    """A file on a server. Each read is one request for a range."""

    def __init__(self, address: str, size: int, store: Store) -> None:
        self._address = address
        self._size = size
        self._store = store
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = max(origins[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._size)
        if end <= self._position:
            return 0
        # zipfile would take a failed request, which is an OSError, for a damaged archive.
        with explaining_failures(self._address):
            response = _request_range(self._address, self._position, end - 1, self._store)
            block = response.content
        if response.status_code == HTTPStatus.OK:
            block = block[self._position : end]
        buffer[: len(block)] = block
        self._position += len(block)
        return len(block)
