"""Download files into a cache that knows each by its hash."""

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
from posixpath import commonpath
from typing import Annotated
from urllib.parse import urlsplit

import requests
from pydantic import Field
from requests.adapters import HTTPAdapter, Retry

from vllm_kiln import __version__
from vllm_kiln._util.files import file_sha256, replacing
from vllm_kiln._util.masking import origin_of
from vllm_kiln._util.tables import Frozen
from vllm_kiln.errors import BuildError, UnavailableError
from vllm_kiln.site.addresses import login_in
from vllm_kiln.site.site import Site

TIMEOUT = (15, 180)
NETWORK_REMEDY = "Check the network, or name a mirror or proxy in kiln.toml (docs/site-settings.md)."
CERTIFICATE_REMEDY = "Give your private CA as `ca_bundle` in kiln.toml, or in SSL_CERT_FILE."
LOGIN_REMEDY = (
    "Check the user name and password: in its address, in ~/.netrc, "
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
        session = requests.Session()
        session.headers["User-Agent"] = f"vllm-kiln/{__version__}"
        for scheme in ("http://", "https://"):
            session.mount(scheme, _SiteAdapter(self.site))
        return session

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

    def holds(self, sha256: str) -> bool:
        """Whether the file is there with those very bytes. A damaged one is replaced when it is stored again."""
        try:
            return file_sha256(self.path(sha256)) == sha256
        except OSError:
            return False

    def add(self, path: Path) -> str:
        """It is named by what is copied, as it may be edited meanwhile."""
        return sha256 if self.holds(sha256 := file_sha256(path)) else self.download(str(path), None)

    def download(self, address: str, sha256: str | None, on_bytes: OnBytes | None = None) -> str:
        """Put the file in the store, unless it is there, and return its hash."""
        if sha256 and self.holds(sha256):
            return sha256
        with self.site.cache.scratch() as folder:
            found = self.save(address, folder / "download", on_bytes)
            if sha256 and found != sha256:
                raise BuildError(
                    f"{address} has the hash {found}, but {sha256} is locked.",
                    "The mirror holds a damaged or different file. Use another mirror, or lock again if you trust it.",
                )
            (folder / "download").replace(self.path(found))
        return found

    def save(self, address: str, target: Path, on_bytes: OnBytes | None = None, attempt: int = 1) -> str:
        """Copy what is at an address or a path, and return its hash."""
        digest, started = hashlib.sha256(), False
        report = on_bytes or (lambda done, size: self.site.progress.moved(done, done / size if size else 0))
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

    @contextmanager
    def get(
        self, address: str, tolerated: tuple[int, ...] = (), timeout: tuple[int, int] = TIMEOUT
    ) -> Iterator[requests.Response]:
        self.site.refuse_if_offline(address)
        with reaching(address), self.session.get(address, stream=True, timeout=timeout) as response:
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
def reaching(address: str) -> Iterator[None]:
    """Turn a failed request into its cause and remedy."""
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


class _SiteAdapter(HTTPAdapter):
    """Goes the site's way, and lends each mirror's credentials to its files, whose links come without them."""

    def __init__(self, site: Site) -> None:
        passing_faults = (429, 500, 502, 503, 504)
        retry = Retry(2, backoff_factor=0.3, status_forcelist=passing_faults, raise_on_status=False)
        super().__init__(max_retries=retry, pool_maxsize=16)
        mirrors = (*site.settings.python_sources, site.settings.conda_channel)
        self._with_logins = list(filter(login_in, mirrors))
        self._site = site

    def _login_for(self, address: str) -> tuple[bytes, bytes] | None:
        """One host may hold several indexes, each with a login of its own. The nearest path wins."""
        path = urlsplit(address).path or "/"
        on_host = (it for it in self._with_logins if origin_of(it) == origin_of(address))
        nearest = max(on_host, key=lambda it: commonpath([urlsplit(it).path or "/", path]), default="")
        return login_in(address) or login_in(nearest)

    def send(self, request, **options):  # type: ignore[no-untyped-def, override]
        site, origin = self._site, origin_of(request.url)
        if login := self._login_for(request.url):
            request.prepare_auth(login)
        is_trusted = {origin[1], f"{origin[1]}:{origin[2]}"} & set(site.settings.insecure_hosts)
        options["verify"] = False if is_trusted else site.environment.get("REQUESTS_CA_BUNDLE") or True
        options["proxies"] = site.proxies_for(request.url)
        return super().send(request, **options)
