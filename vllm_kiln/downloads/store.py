"""Download files into a cache that knows each by its hash.

Most commands download nothing, and `requests` is slow to import. It is imported where it is first needed.
"""

from __future__ import annotations

import hashlib
import os
import tarfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from vllm_kiln._util.files import file_sha256, replacing
from vllm_kiln._util.tables import Frozen
from vllm_kiln.errors import BuildError, UnavailableError
from vllm_kiln.site.site import Site

if TYPE_CHECKING:
    import requests

TIMEOUT = (15, 180)
NETWORK_REMEDY = "Check the network, or name a mirror or proxy in kiln.toml (docs/reference/settings.md)."
CERTIFICATE_REMEDY = "Give your private CA as `ca_bundle` in kiln.toml, or in SSL_CERT_FILE."
LOGIN_REMEDY = (
    "Check the user name and password: in its URL, in ~/.netrc, "
    "or in UV_INDEX_<NAME>_USERNAME and UV_INDEX_<NAME>_PASSWORD."
)
ARCHIVE_ERRORS = (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError)
_ATTEMPTS = 3
_BLOCK = 1 << 20
OnBytes = Callable[[int, int], None]
"""Is told how many bytes of a file have come, and how many it has. That is 0 if the server does not say."""


class LockedFile(Frozen):
    name: str
    version: str
    file: Annotated[str, Field(pattern=r"^([\w-]+/)?\w[\w.+!-]*$")]
    """A conda package's file starts with its subdirectory, as in `noarch/`."""
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Store:
    def __init__(self, site: Site) -> None:
        self.site = site

    @cached_property
    def session(self) -> requests.Session:
        from vllm_kiln.downloads.sessions import open_session

        return open_session(self.site)

    def path(self, sha256: str) -> Path:
        return self.site.cache.folder("downloads") / sha256

    def named_path(self, sha256: str, file: str) -> Path:
        """For the programs that tell a file's kind by its name."""
        named = self.site.cache.folder("named", sha256) / Path(file).name
        if not (named.exists() and named.samefile(self.path(sha256))):
            with replacing(named) as link:
                os.link(self.path(sha256), link)
        return named

    def conda_paths(self, package: LockedFile) -> list[str]:
        """The files that a conda package installs."""
        from rattler import PathsJson  # It is slow to import.

        listing = PathsJson.from_package_archive(self.named_path(package.sha256, package.file))
        return [str(entry.relative_path) for entry in listing.paths]

    def contains(self, sha256: str) -> bool:
        """Whether the file is there with those very bytes. A damaged one is replaced when it is stored again."""
        try:
            return file_sha256(self.path(sha256)) == sha256
        except OSError:
            return False

    def add(self, path: Path) -> str:
        """Copy a local file into the store, and return its hash."""
        sha256 = file_sha256(path)
        if self.contains(sha256):
            return sha256
        # The copy is hashed again, since the file may have been edited in the meantime.
        return self.download(str(path), None)

    def download(self, address: str, sha256: str | None, on_bytes: OnBytes | None = None) -> str:
        """Put the file in the store, unless it is there, and return its hash."""
        if sha256 and self.contains(sha256):
            return sha256
        with self.site.cache.scratch() as folder:
            found = self.save(address, folder / "download", on_bytes)
            if sha256 and found != sha256:
                raise BuildError(
                    f"{address} has the hash {found}, but {sha256} is locked.",
                    "The mirror has a damaged or different file. Use another mirror, or lock again if you trust it.",
                )
            (folder / "download").replace(self.path(found))
        return found

    def save(self, address: str, target: Path, on_bytes: OnBytes | None = None, attempt: int = 1) -> str:
        """Copy what is at an address or a path, and return its hash."""
        digest = hashlib.sha256()
        started = False
        report = on_bytes or self._report_bytes
        try:
            with self._opened(address) as (blocks, size), target.open("wb") as stream:
                started = True
                for block in blocks:
                    digest.update(block)
                    stream.write(block)
                    report(stream.tell(), size)
        except UnavailableError:
            # The adapter has already retried whatever failed before the body began.
            if not started or attempt == _ATTEMPTS:
                raise
            time.sleep(attempt)
            return self.save(address, target, on_bytes, attempt + 1)
        return digest.hexdigest()

    def _report_bytes(self, done: int, size: int) -> None:
        self.site.progress.moved(done, done / size if size else 0)

    @contextmanager
    def get(
        self, address: str, tolerated: tuple[int, ...] = (), timeout: tuple[int, int] = TIMEOUT
    ) -> Iterator[requests.Response]:
        self.site.refuse_if_offline(address)
        with (
            explaining_failures(address),
            self.session.get(address, stream=True, timeout=timeout) as response,
        ):
            if response.status_code not in tolerated:
                response.raise_for_status()
            yield response

    @contextmanager
    def _opened(self, address: str) -> Iterator[tuple[Iterator[bytes], int]]:
        if "://" in address:
            with self.get(address) as response:
                size = response.headers.get("Content-Length", "")
                yield response.iter_content(_BLOCK), int(size) if size.isdecimal() else 0
        else:
            with open(address, "rb") as file:
                yield iter(partial(file.read, _BLOCK), b""), 0


@contextmanager
def explaining_failures(address: str) -> Iterator[None]:
    """Turn a failed request into its cause and remedy."""
    import requests

    try:
        yield
    except requests.exceptions.SSLError:
        raise UnavailableError(f"The certificate of {address} is not trusted.", CERTIFICATE_REMEDY) from None
    except requests.RequestException as error:
        if error.response is None:
            cause = str(error).rpartition("Caused by ")[2].rpartition(">: ")[2].rstrip("')\"")
            raise UnavailableError(f"{address} cannot be reached: {cause}", NETWORK_REMEDY) from None
        refused = error.response.status_code in (401, 403, 407)
        raise UnavailableError(
            f"{address} answered {error.response.status_code} {error.response.reason}.",
            LOGIN_REMEDY if refused else NETWORK_REMEDY,
        ) from None
