"""The releases that the resolver may choose from, and what each of them requires."""

import email
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import date
from email.message import Message

from packaging.version import InvalidVersion, Version

from vllm_kiln.downloads.indexes import OfferedFile, by_version
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.downloads.store import LockedFile
from vllm_kiln.downloads.wheel_metadata import offered_metadata
from vllm_kiln.locking.python_files import best_file, lock_offer
from vllm_kiln.locking.version_query import Allowances, VersionQuery


@dataclass(frozen=True)
class Candidate:
    name: str
    version: str
    file: OfferedFile | None
    """What an image would install. None if the base has this version already, and no index has a wheel of it."""
    any_wheel: OfferedFile | None = None
    """A wheel of the release, perhaps for another platform, whose metadata says what the release requires."""
    place: int = 0
    """Its index's position among those that may supply the package."""

    @property
    def needs_building(self) -> bool:
        return self.file is not None and not self.file.file.endswith(".whl")

    def is_later_than(self, limit: date | None) -> bool:
        if limit is None or self.file is None or self.file.uploaded is None:
            return False
        return self.file.uploaded.date() >= limit


class Candidates:
    """Remembers what it has read, across all the attempts to answer one query."""

    def __init__(
        self, query: VersionQuery, sources: Packages, only: Mapping[str, LockedFile] | None = None
    ) -> None:
        """A package in `only` has that downloaded wheel as its one release, and no index is asked for it."""
        self._only = only or {}
        self.query = query
        self.sources = sources
        self._listed: dict[tuple[str, ...], list[Candidate]] = {}
        self._metadata: dict[Candidate, Message] = {}
        self._needed_sources: set[Candidate] = set()

    def of(self, name: str) -> list[Candidate]:
        """Every release that the image could install, oldest first within each index."""
        if name in self._only:
            wheel = self._only[name]
            offer = OfferedFile(wheel.file, wheel.version, str(self.sources.path(wheel.sha256)), wheel.sha256)
            return [Candidate(name, wheel.version, offer, offer)]
        suppliers = self.sources.indexes.suppliers(name)
        key = (name, *suppliers)
        if key not in self._listed:
            self._listed[key] = self._list(name, suppliers)
        return self._listed[key]

    def has_listed(self, name: str) -> bool:
        return any(key[0] == name for key in self._listed.copy())

    def find(self, name: str, version: str) -> Candidate | None:
        return next((found for found in self.of(name) if found.version == version), None)

    def offered(self, name: str, allowances: Allowances) -> list[Candidate]:
        """A release that must be built is offered only if it is needed, since a wheel is safer and quicker."""
        in_time = self._in_time(name, allowances)
        if all(candidate.needs_building for candidate in in_time):
            return in_time
        return [
            candidate
            for candidate in in_time
            if not candidate.needs_building
            or candidate in self._needed_sources
            or candidate.version == self.query.preferred.get(name)
        ]

    def breaks_date_limit(self, candidate: Candidate) -> bool:
        query = self.query
        if candidate.name in query.exempt_from_date or query.settled.get(candidate.name) == candidate.version:
            return False
        return candidate.is_later_than(query.released_before)

    def offer_sources(self, name: str, fitting: Iterable[str], allowances: Allowances) -> bool:
        """If none of the fitting versions is offered, offer those that must be built. Return whether any is new."""
        versions = set(fitting)
        if any(candidate.version in versions for candidate in self.offered(name, allowances)):
            return False
        found = {candidate for candidate in self._in_time(name, allowances) if candidate.version in versions}
        self._needed_sources |= found
        return bool(found)

    def metadata(self, candidate: Candidate) -> Message:
        """A source archive seems to require nothing until `read_source` has been called for it."""
        if candidate not in self._metadata and candidate.any_wheel and not self.query.no_deps:
            text = offered_metadata(candidate.any_wheel, self.sources)
            self._metadata[candidate] = email.message_from_string(text)
        return self._metadata.get(candidate, Message())

    def read_source(self, candidate: Candidate) -> bool:
        """Learn what a chosen source archive requires. Return whether that was not known before."""
        query = self.query
        is_known = (
            candidate.any_wheel is not None or candidate in self._metadata or not candidate.needs_building
        )
        if is_known or query.no_deps or query.read_source is None:
            return False
        # The archive may be a stranger's, under the name of a package on an index that refused us.
        self.sources.indexes.check_refusals()
        archive = lock_offer(candidate.name, candidate.version, candidate.file, self.sources)
        self.sources.fetch([archive])
        self._metadata[candidate] = query.read_source(archive, query.base.python)
        return True

    def _in_time(self, name: str, allowances: Allowances) -> list[Candidate]:
        if allowances.may_be_late(name):
            return self.of(name)
        return [candidate for candidate in self.of(name) if not self.breaks_date_limit(candidate)]

    def _list(self, name: str, suppliers: list[str]) -> list[Candidate]:
        files_by_place = [list(self.sources.indexes.files(index, name)) for index in suppliers] or [[]]
        files_by_place[0] = [*self.sources.linked(name), *files_by_place[0]]
        found: dict[Version, Candidate] = {}
        for place, files in enumerate(files_by_place):
            for version, release in sorted(by_version(files).items()):
                candidate = self._candidate(name, version, release, place)
                if candidate:
                    found.setdefault(version, candidate)
        in_base = self._version_in_base(name)
        if in_base in found and found[in_base].needs_building:
            found[in_base] = Candidate(name, str(in_base), None, found[in_base].any_wheel)
        # A vendor's own build of a package is on no index, and should stay all the same.
        if in_base and in_base not in found and not self.query.inputs.conda:
            found[in_base] = Candidate(name, str(in_base), None)
        return list(found.values())

    def _candidate(
        self, name: str, version: Version, files: list[OfferedFile], place: int
    ) -> Candidate | None:
        file = best_file(files, self.query.base, self.query.inputs.platform)
        if file is None:
            return None
        wheels = (offer for offer in (file, *files) if offer.file.endswith(".whl"))
        candidate = Candidate(name, str(version), file, next(wheels, None), place)
        if candidate.needs_building and self.query.read_source is None:
            return None
        return candidate

    def _version_in_base(self, name: str) -> Version | None:
        try:
            return Version(self.query.base.packages.get(name, ""))
        except InvalidVersion:
            return None
