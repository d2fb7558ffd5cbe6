"""Fetch Debian packages that have left the mirror from a snapshot service, which keeps every file.

The service names a file by its SHA-1, and a lock has only the SHA-256. So the service is asked for the files of the
locked name and version. Its answer is only a hint: a download counts if it has the lock's hash.
"""

from collections.abc import Sequence
from pathlib import PurePosixPath
from urllib.parse import quote

from pydantic import BaseModel, Field, ValidationError

from vllm_kiln.downloads.store import Store
from vllm_kiln.errors import BuildError, UnavailableError
from vllm_kiln.locking.lock_file import SystemFile
from vllm_kiln.site.addresses import without_login
from vllm_kiln.site.site import Site

PUBLIC_SERVICE = "https://snapshot.debian.org"


class _Build(BaseModel):
    architecture: str
    hash: str = Field(pattern=r"^[0-9a-f]+$")


class _Listing(BaseModel):
    result: list[_Build]


def fetch_from_snapshot(files: Sequence[SystemFile], site: Site) -> None:
    """Afterwards the store has each file with its locked bytes."""
    service = site.settings.debian_snapshot.rstrip("/")
    if not service:
        if not site.settings.may_ask_public_snapshot:
            raise UnavailableError("No snapshot service was asked, since KILN_PUBLIC_SNAPSHOT is `never`.")
        service = PUBLIC_SERVICE
    store = Store(site)
    for file in files:  # One at a time, since the public service limits each client's rate.
        _fetch(file, service, store)
        site.progress.note(
            f"{file.name} {file.version} has left the mirror. It came from {without_login(service)}."
        )


def _fetch(file: SystemFile, service: str, store: Store) -> None:
    architecture = PurePosixPath(file.file).stem.rpartition("_")[2]
    reason = "does not have"
    # Two of Debian's archives may have different builds of one version.
    for build in _builds_of(file, service, store):
        if build.architecture != architecture:
            continue
        try:
            store.download(f"{service}/file/{build.hash}", file.sha256)
        except BuildError:
            reason = "has other bytes than the locked ones for"
        else:
            return
    raise UnavailableError(f"{without_login(service)} {reason} {file.name} {file.version}.")


def _builds_of(file: SystemFile, service: str, store: Store) -> list[_Build]:
    address = f"{service}/mr/binary/{quote(file.name)}/{quote(file.version)}/binfiles"
    with store.get(address, tolerated=(404,)) as response:
        if response.status_code == 404:
            return []
        try:
            return _Listing.model_validate_json(response.content).result
        except ValidationError:
            raise UnavailableError(
                f"{without_login(service)} does not answer as Debian's snapshot service does."
            ) from None
