"""Find files on the site's Python indexes and conda channel."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TypeVar

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from vllm_kiln.downloads.store import TIMEOUT, LockedFile, OnBytes, Store, reaching
from vllm_kiln.errors import UnavailableError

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


class Packages(Store):
    """The store, filled from the site's mirrors. Their clients are slow to import, so that happens on use."""

    @property
    def conda_channel(self) -> str:
        if self.site.settings.conda_channel:
            return self.site.settings.conda_channel.rstrip("/")
        from rattler import Channel

        return Channel("conda-forge").base_url.rstrip("/")

    def offers(self, name: str) -> Iterator[OfferedFile]:
        """Yield a project's files, from the sources in the order in which uv consults them."""
        import pypi_simple

        settings = self.site.settings
        indexes = (*settings.extra_python_indexes, settings.python_index or pypi_simple.PYPI_SIMPLE_ENDPOINT)
        for links in settings.find_links:
            yield from self._linked_files(links, name)
        for index in () if settings.no_index else indexes:
            try:
                with reaching(index):
                    page = pypi_simple.PyPISimple(index, session=self.session).get_project_page(name, TIMEOUT)
            except pypi_simple.NoSuchProjectError:
                continue
            except (pypi_simple.UnsupportedContentTypeError, ValueError):
                remedy = "An index's address usually ends in /simple."
                raise UnavailableError(f"{index} does not answer as a Python index.", remedy) from None
            for file in page.packages:
                sha256 = file.digests.get("sha256")
                yield OfferedFile(file.filename, file.version or "", file.url, sha256, file.upload_time)

    def releases(self, name: str) -> dict[Version, list[OfferedFile]]:
        found: dict[Version, list[OfferedFile]] = {}
        for offer in self.offers(name):
            with suppress(InvalidVersion):
                found.setdefault(Version(offer.version), []).append(offer)
        return found

    def lacking(self, files: Sequence[LockedFile]) -> list[LockedFile]:
        held = in_parallel(self.holds, [file.sha256 for file in files])
        return list({it.sha256: it for it, is_held in zip(files, held, strict=True) if not is_held}.values())

    def fetch(self, files: Sequence[LockedFile]) -> None:
        """Afterwards the store has each file with its locked bytes, whatever it had before."""
        missing, guard = self.lacking(files), threading.Lock()
        begun: dict[str, tuple[int, float]] = {}

        def report(file: LockedFile, done: int, size: int) -> None:
            with guard:  # A lock holds no sizes, so each file is an equal part of the whole.
                begun[file.sha256] = done, done / size if size else 1.0
                total, parts = map(sum, zip(*begun.values(), strict=True))
                self.site.progress.moved(
                    total, parts / len(missing), f"({parts:.0f} of {len(missing)} files)"
                )

        list(in_parallel(lambda file: self._fetch_one(file, partial(report, file)), missing))

    def _fetch_one(self, locked: LockedFile, on_bytes: OnBytes) -> str:
        if "/" in locked.file:
            return self.download(f"{self.conda_channel}/{locked.file}", locked.sha256, on_bytes)
        for offer in self.offers(locked.name):
            if offer.file == locked.file and offer.sha256 in (None, locked.sha256):
                return self.download(offer.address, locked.sha256, on_bytes)
        raise UnavailableError(
            f"No configured index offers {locked.file} with its locked hash.",
            f"Name a mirror that has it in kiln.toml, or choose again: lock --upgrade-package {locked.name}",
        )

    def _linked_files(self, location: str, name: str) -> Iterator[OfferedFile]:
        from pypi_simple import RepositoryPage, UnparsableFilenameError, parse_filename

        if "://" not in location:
            links = [(path.name, str(path)) for path in sorted(Path(location).iterdir())]
        else:
            with self.get(location) as page:
                links = [(it.text, it.url) for it in RepositoryPage.from_html(page.text, page.url).links]
        for file, address in links:
            try:
                project, version, _ = parse_filename(file, name)
            except UnparsableFilenameError:
                continue
            if canonicalize_name(project) == name:
                yield OfferedFile(file, version, address)
