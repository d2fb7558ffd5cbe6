"""The content-addressed cache of downloaded files."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter, Retry

from vllm_kiln import __version__
from vllm_kiln.errors import BuildError, UnavailableError
from vllm_kiln.files import file_sha256
from vllm_kiln.leftovers import scratch_folder
from vllm_kiln.paths import cache_folder
from vllm_kiln.site.settings import Site

TIMEOUT = (15, 180)
_ATTEMPTS = 3
NETWORK_REMEDY = "Check the network, or name a mirror or proxy in kiln.toml (docs/site-settings.md)."
CERTIFICATE_REMEDY = "Give your private CA as `ca_bundle` in kiln.toml, or in SSL_CERT_FILE."


def stored_path(sha256: str) -> Path:
    return cache_folder("downloads") / sha256


def holds(sha256: str) -> bool:
    """Whether the file is there with those very bytes. A damaged one is replaced when it is stored again."""
    try:
        return file_sha256(stored_path(sha256)) == sha256
    except OSError:
        return False


def store_local_file(path: Path) -> str:
    if holds(sha256 := file_sha256(path)):
        return sha256
    with path.open("rb") as stream:  # It is named by what is copied, as it may be edited meanwhile.
        return _save(iter(lambda: stream.read(1 << 20), b""))


def unreachable(address: str, error: requests.RequestException) -> UnavailableError:
    if isinstance(error, requests.exceptions.SSLError):
        return UnavailableError(f"The certificate of {address} is not trusted.", CERTIFICATE_REMEDY)
    if error.response is None:
        cause = str(error).rpartition("Caused by ")[2].rpartition(">: ")[2].rstrip("')\"")
        return UnavailableError(f"{address} cannot be reached: {cause}", NETWORK_REMEDY)
    refused = error.response.status_code in (401, 403, 407)
    return UnavailableError(
        f"{address} answered {error.response.status_code} {error.response.reason}.",
        "Check the user name and password in its address, or in ~/.netrc." if refused else NETWORK_REMEDY,
    )


class _SiteAdapter(HTTPAdapter):
    """Lends each mirror's credentials to its files, whose links come without them."""

    def __init__(self, site: Site) -> None:
        retry = Retry(
            2, backoff_factor=0.3, status_forcelist=(429, 500, 502, 503, 504), raise_on_status=False
        )
        super().__init__(max_retries=retry, pool_maxsize=16)
        mirrors = (site.python_index, *site.extra_python_indexes, *site.find_links, site.conda_channel)
        self._logins = {_origin(url): requests.utils.get_auth_from_url(url) for url in mirrors if "@" in url}
        self._insecure_hosts = site.insecure_hosts

    def send(self, request, **options):  # type: ignore[no-untyped-def, override]
        origin = _origin(request.url)
        if origin in self._logins:
            request.prepare_auth(self._logins[origin])
        if {origin[1], f"{origin[1]}:{origin[2]}"} & set(self._insecure_hosts):
            options["verify"] = False
        return super().send(request, **options)


def _origin(address: str) -> tuple[str, str | None, int]:
    parts = urlsplit(address)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def open_session(site: Site) -> requests.Session:
    session = requests.Session()
    session.headers["User-Agent"] = f"vllm-kiln/{__version__}"
    for scheme in ("http://", "https://"):
        session.mount(scheme, _SiteAdapter(site))
    return session


def download(session: requests.Session, address: str, sha256: str | None) -> str:
    """Put the file in the store, unless it is there, and return its hash."""
    if sha256 and holds(sha256):
        return sha256
    is_local = "://" not in address
    found = store_local_file(Path(address)) if is_local else _download_with_retries(session, address)
    if sha256 and found != sha256:
        stored_path(found).unlink(missing_ok=True)
        raise BuildError(
            f"{address} has the hash {found}, but {sha256} is locked.",
            "The mirror holds a damaged or different file. Use another mirror, or lock again if you trust it.",
        )
    return found


def _download_with_retries(session: requests.Session, address: str) -> str:
    attempt = 1
    while True:
        started = False
        try:
            with session.get(address, stream=True, timeout=TIMEOUT) as response:
                response.raise_for_status()
                started = True
                return _save(response.iter_content(1 << 20))
        except requests.RequestException as error:
            # The adapter has already retried whatever failed before the body began.
            if not started or attempt == _ATTEMPTS:
                raise unreachable(address, error) from None
        time.sleep(attempt)
        attempt += 1


def _save(blocks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    with scratch_folder() as folder:
        partial = folder / "download"
        with partial.open("wb") as stream:
            for block in blocks:
                digest.update(block)
                stream.write(block)
        partial.replace(stored_path(digest.hexdigest()))
    return digest.hexdigest()
