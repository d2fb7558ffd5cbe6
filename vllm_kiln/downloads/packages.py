"""Find files on the site's Python indexes and conda channel."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import date
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from packaging.utils import canonicalize_name
from packaging.version import Version

from vllm_kiln.downloads.indexes import Indexes, OfferedFile, by_version
from vllm_kiln.downloads.store import LockedFile, OnBytes, Store
from vllm_kiln.downloads.vllm_commits import CommitWheel, wheel_address
from vllm_kiln.errors import BuildError, KilnError, UnavailableError
from vllm_kiln.site.site import Site

Item = TypeVar("Item")
Result = TypeVar("Result")
File = TypeVar("File", bound=LockedFile)


def in_parallel(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    pool = ThreadPoolExecutor(8)
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(wait=sys.exc_info()[0] is None, cancel_futures=True)


class Packages(Store):
    """The store, filled from the site's mirrors. Their clients are slow to import, so that happens on use."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.indexes = Indexes(self)
        self._links = cache(self._read_links)

    @property
    def conda_channel(self) -> str:
        if self.site.settings.conda_channel:
            return self.site.settings.conda_channel.rstrip("/")
        from rattler import Channel

        return Channel("conda-forge").base_url.rstrip("/")

    def offers(self, name: str) -> Iterator[OfferedFile]:
        """Yield a project's files from every source, in the order of the search."""
        yield from self.linked(name)
        for index in self.indexes.searched_for(name):
            yield from self.indexes.files(index, name)

    def releases(self, name: str) -> dict[Version, list[OfferedFile]]:
        """A version that the package's suppliers have comes only from them. Another comes from its first index."""
        indexes = self.indexes
        found: dict[Version, list[OfferedFile]] = {}
        for index in reversed(indexes.having(name)):
            found |= by_version(indexes.files(index, name))
        found |= by_version(
            [file for index in indexes.suppliers(name) for file in indexes.files(index, name)]
        )
        for version, files in by_version(list(self.linked(name))).items():
            found[version] = files + found.get(version, [])
        return found

    def lacking(self, files: Sequence[File]) -> list[File]:
        """Those that the store does not have intact, with one file for each hash."""
        answers = in_parallel(self.contains, [file.sha256 for file in files])
        missing = {}
        for file, is_stored in zip(files, answers, strict=True):
            if not is_stored:
                missing[file.sha256] = file
        return list(missing.values())

    def fetch(self, files: Sequence[LockedFile]) -> None:
        """Afterwards the store has each file with its locked bytes, whatever it had before."""
        missing = self.lacking(files)
        for file in missing:
            self.site.refuse_if_offline(file.file)
        guard = threading.Lock()
        bytes_done: dict[str, int] = {}
        shares_done: dict[str, float] = {}

        def report(file: LockedFile, done: int, size: int) -> None:
            with guard:
                bytes_done[file.sha256] = done
                shares_done[file.sha256] = done / size if size else 1.0
                # A lock records no sizes, so each file is an equal part of the whole.
                files_done = sum(shares_done.values())
                detail = f"({files_done:.0f} of {len(missing)} files)"
                self.site.progress.moved(sum(bytes_done.values()), files_done / len(missing), detail)

        list(in_parallel(lambda file: self._fetch_one(file, partial(report, file)), missing))

    def _fetch_one(self, locked: LockedFile, on_bytes: OnBytes) -> str:
        if "/" in locked.file:
            return self.download(f"{self.conda_channel}/{locked.file}", locked.sha256, on_bytes)
        if isinstance(locked, CommitWheel):
            return self.download(
                wheel_address(locked.commit, locked.file, self.site), locked.sha256, on_bytes
            )
        failure: KilnError = UnavailableError(
            f"No configured index offers {locked.file} with its locked hash.",
            f"Name a mirror that has it in kiln.toml, or choose again: lock --upgrade-package {locked.name}",
        )
        for offer in self.offers(locked.name):
            if offer.file == locked.file and offer.sha256 in (None, locked.sha256):
                try:
                    return self.download(offer.address, locked.sha256, on_bytes)
                except BuildError as error:  # This source has other bytes under that name. Try the next.
                    failure = error
        self.indexes.check_refusals()
        raise failure

    def linked(self, name: str) -> Iterator[OfferedFile]:
        """A project's files in the site's find-links."""
        for location in self.site.settings.find_links:
            yield from self._linked_files(location, name)

    def _linked_files(self, location: str, name: str) -> Iterator[OfferedFile]:
        from pypi_simple import UnparsableFilenameError, parse_filename

        for file, address in self._links(location):
            try:
                project, version, _ = parse_filename(file, name)
            except UnparsableFilenameError:
                continue
            if canonicalize_name(project) == name:
                yield OfferedFile(file, version, address)

    def _read_links(self, location: str) -> list[tuple[str, str]]:
        """The name and the address of each file in a folder, or on a page."""
        from pypi_simple import RepositoryPage

        if "://" not in location:
            return [(path.name, str(path)) for path in sorted(Path(location).iterdir())]
        with self.get(location) as page:
            return [(link.text, link.url) for link in RepositoryPage.from_html(page.text, page.url).links]

    def upload_date(self, file: LockedFile) -> date | None:
        """None if no index gives one. It is remembered, since it never changes."""
        note = self.site.cache.folder("metadata") / f"{file.sha256}.uploaded"
        with suppress(OSError, ValueError):
            return date.fromisoformat(note.read_text(encoding="utf-8"))
        offer = self.offer_of(file)
        if offer is None or offer.uploaded is None:
            return None
        note.write_text(offer.uploaded.date().isoformat(), encoding="utf-8")
        return offer.uploaded.date()

    def offer_of(self, file: LockedFile) -> OfferedFile | None:
        """Where a locked file comes from. A package's supplier counts before an index that copies it."""
        release = self.releases(file.name).get(Version(file.version), [])
        for offer in (*release, *self.offers(file.name)):
            if offer.file == file.file and offer.sha256 in (None, file.sha256):
                return offer
        return None
