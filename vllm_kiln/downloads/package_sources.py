"""Find files on the site's Python indexes and conda channel."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TypeVar

import requests
from packaging.utils import canonicalize_name
from pypi_simple import (
    PYPI_SIMPLE_ENDPOINT,
    NoSuchProjectError,
    PyPISimple,
    RepositoryPage,
    UnparsableFilenameError,
    UnsupportedContentTypeError,
    parse_filename,
)

from vllm_kiln.downloads import store
from vllm_kiln.errors import UnavailableError
from vllm_kiln.locking.lock_file import LockedFile
from vllm_kiln.progress import Progress
from vllm_kiln.site.settings import Site

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class OfferedFile:
    file: str
    version: str
    address: str
    sha256: str | None = None
    uploaded: datetime | None = None


def in_parallel(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    pool = ThreadPoolExecutor(8)
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(wait=sys.exc_info()[0] is None, cancel_futures=True)


class PackageSources:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.session = store.open_session(site)

    @property
    def conda_channel(self) -> str:
        if self.site.conda_channel:
            return self.site.conda_channel.rstrip("/")
        from rattler import Channel

        return Channel("conda-forge").base_url.rstrip("/")

    def offers(self, name: str) -> Iterator[OfferedFile]:
        """Yield a project's files, from the sources in the order in which uv consults them."""
        indexes = (*self.site.extra_python_indexes, self.site.python_index or PYPI_SIMPLE_ENDPOINT)
        for links in self.site.find_links:
            yield from self._linked_files(links, name)
        for index in () if self.site.no_index else indexes:
            try:
                page = PyPISimple(index, session=self.session).get_project_page(name, timeout=store.TIMEOUT)
            except NoSuchProjectError:
                continue
            except requests.RequestException as error:
                raise store.unreachable(index, error) from None
            except (UnsupportedContentTypeError, ValueError):
                raise UnavailableError(
                    f"{index} does not answer as a Python index.",
                    "An index's address usually ends in /simple.",
                ) from None
            for file in page.packages:
                yield OfferedFile(
                    file.filename, file.version or "", file.url, file.digests.get("sha256"), file.upload_time
                )

    def fetch(self, files: Sequence[LockedFile], progress: Progress) -> None:
        """Afterwards the store has each file with its locked bytes, whatever it had before."""
        held = list(in_parallel(store.holds, [file.sha256 for file in files]))
        missing = [file for file, is_held in zip(files, held, strict=True) if not is_held]
        for done, file in enumerate(in_parallel(self._fetch_one, missing), 1):
            progress.activity(f"{done} of {len(missing)} files: {file.name} {file.version}")

    @contextmanager
    def fetching_ahead(self, files: Sequence[LockedFile]) -> Iterator[None]:
        """Download beside other work, for as long as that lasts. `fetch` gets the rest, and reports any error."""
        missing = deque(file for file in files if not store.stored_path(file.sha256).exists())

        def work() -> None:
            with suppress(Exception):  # An empty queue ends it too.
                while True:
                    self._fetch_one(missing.popleft())

        # Daemons, so that a failed build does not wait for a large file.
        threads = [threading.Thread(target=work, daemon=True) for _ in range(4)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            missing.clear()
        for thread in threads:
            thread.join()

    def _fetch_one(self, locked: LockedFile) -> LockedFile:
        if "/" in locked.file:
            store.download(self.session, f"{self.conda_channel}/{locked.file}", locked.sha256)
            return locked
        for offer in self.offers(locked.name):
            if offer.file == locked.file and offer.sha256 in (None, locked.sha256):
                store.download(self.session, offer.address, locked.sha256)
                return locked
        raise UnavailableError(
            f"No configured index offers {locked.file} with its locked hash.",
            f"Name a mirror that has it in kiln.toml, or choose again: lock --upgrade-package {locked.name}",
        )

    def _linked_files(self, location: str, name: str) -> Iterator[OfferedFile]:
        if "://" not in location:
            links = [(path.name, str(path)) for path in sorted(Path(location).iterdir())]
        else:
            try:
                response = self.session.get(location, timeout=store.TIMEOUT)
                response.raise_for_status()
            except requests.RequestException as error:
                raise store.unreachable(location, error) from None
            links = [
                (link.text, link.url) for link in RepositoryPage.from_html(response.text, response.url).links
            ]
        for file, address in links:
            try:
                project, version, _ = parse_filename(file, name)
            except UnparsableFilenameError:
                continue
            if canonicalize_name(project) == name:
                yield OfferedFile(file, version, address)
