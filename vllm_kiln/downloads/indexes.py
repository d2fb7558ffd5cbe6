"""Read the site's Python indexes, and decide which of them may supply a package."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatchcase
from functools import cache
from http import HTTPStatus

import requests
from packaging.version import InvalidVersion, Version

from vllm_kiln.downloads.store import LOGIN_REMEDY, TIMEOUT, Store, reaching
from vllm_kiln.errors import UnavailableError
from vllm_kiln.site.addresses import without_login
from vllm_kiln.site.settings import FIRST_INDEX

_REFUSAL_REMEDY = (
    f"{LOGIN_REMEDY}\nIf it only lacks the packages that were asked for, list it in uv.toml as an [[index]] "
    "with its url and `ignore-error-codes = [403]`."
)


@dataclass(frozen=True)
class OfferedFile:
    file: str
    version: str
    address: str
    sha256: str | None = None
    uploaded: datetime | None = None
    index: str = ""
    """Empty for a file that a find-links page or folder lists."""
    requires_python: str | None = None
    is_yanked: bool = False
    has_metadata: bool = False


def by_version(files: Sequence[OfferedFile]) -> dict[Version, list[OfferedFile]]:
    found: dict[Version, list[OfferedFile]] = {}
    for file in files:
        with suppress(InvalidVersion):
            found.setdefault(Version(file.version), []).append(file)
    return found


class Indexes:
    """Remembers each page, so that all the steps of one lock see the same files."""

    def __init__(self, store: Store) -> None:
        self._store, self._settings = store, store.site.settings
        self._answered: set[str] = set()
        self._forbade: set[str] = set()
        self._public: set[str] = set()
        self.files = cache(self._read_page)
        self.suppliers = cache(self._choose_suppliers)
        self.contested: set[str] = set()
        """The names for which an index was held back, as it may have another package of that name."""

    @staticmethod
    def public() -> str:
        from pypi_simple import PYPI_SIMPLE_ENDPOINT  # It is slow to import.

        return PYPI_SIMPLE_ENDPOINT

    @property
    def main(self) -> str:
        return self._settings.python_index or self.public()

    @property
    def are_several(self) -> bool:
        settings = self._settings
        return not settings.no_index and bool(settings.extra_python_indexes or settings.package_indexes)

    def searched_for(self, name: str) -> list[str]:
        """In order. The longest pattern that matches the name ties it to one index."""
        settings = self._settings
        if settings.no_index:
            return []
        if patterns := [pattern for pattern in settings.package_indexes if fnmatchcase(name, pattern)]:
            return [settings.package_indexes[name if name in patterns else max(patterns, key=len)]]
        return list(dict.fromkeys((*settings.extra_python_indexes, self.main)))

    def holders(self, name: str) -> list[str]:
        return [index for index in self.searched_for(name) if self.files(index, name)]

    def _choose_suppliers(self, name: str) -> list[str]:
        """The first index that has the name, passing over those that only copy a later one."""
        holders = self.holders(name)
        if self._settings.index_strategy != FIRST_INDEX:
            return holders
        if name in self._public:
            return [self.main]
        while any(self._only_copies(holders[0], later, name) for later in holders[1:]):
            del holders[0]
        if holders[1:]:
            self.contested.add(name)
        return holders[:1]

    def pass_over_old_releases(self, name: str, asker: str) -> bool:
        """What a public package asks for is public, so another index's older releases of it are only stale copies."""
        if name not in self.contested or not (asker == "vllm" or self.suppliers(asker) == [self.main]):
            return False
        theirs, public = (
            by_version(self.files(index, name)) for index in (self.suppliers(name)[0], self.main)
        )
        if not public or any(version.local or version >= max(public) for version in theirs):
            return False
        self.contested.remove(name)
        self._public.add(name)
        self.suppliers.cache_clear()
        return True

    def _only_copies(self, index: str, original: str, name: str) -> bool:
        copies, originals = by_version(self.files(index, name)), by_version(self.files(original, name))
        pairs = [(copies[version], originals.get(version, [])) for version in sorted(copies)]
        # Where an index gives no hashes, only the newest release is downloaded to compare it.
        return all(any(_twins(*pair)) for pair in pairs) and (not pairs or self.share_a_file(*pairs[-1]))

    def share_a_file(self, these: Sequence[OfferedFile], those: Sequence[OfferedFile]) -> bool:
        twins = min(_twins(these, those), key=lambda pair: sum(not it.sha256 for it in pair), default=())
        return len({it.sha256 or self._store.download(it.address, None) for it in twins}) == 1

    def how_to_choose(self, names: Sequence[str]) -> str:
        lines = ["Say in kiln.toml which index each must come from:", "  [mirrors.python_packages]"]
        for name in names:
            chosen = self.suppliers(name)[0]
            others = ", ".join(f'"{without_login(it)}"' for it in self.holders(name) if it != chosen)
            lines.append(f'  "{name}" = "{without_login(chosen)}"  # or {others}')
        return "\n".join(lines)

    def _read_page(self, index: str, name: str) -> list[OfferedFile]:
        import pypi_simple

        with reaching(index):
            try:
                client = pypi_simple.PyPISimple(index, session=self._store.session)
                page = client.get_project_page(name, TIMEOUT)
            except pypi_simple.NoSuchProjectError:
                return []
            except requests.HTTPError as error:
                # An index that is kept in a storage bucket says this of every name that it lacks.
                if not self.are_several or error.response.status_code != HTTPStatus.FORBIDDEN:
                    raise
                self._forbade.add(index)
                return []
            except (pypi_simple.UnsupportedContentTypeError, ValueError):
                remedy = "An index's address usually ends in /simple."
                raise UnavailableError(f"{index} does not answer as a Python index.", remedy) from None
        self._answered.add(index)
        return [
            OfferedFile(
                file=file.filename,
                version=file.version or "",
                address=file.url,
                sha256=file.digests.get("sha256"),
                uploaded=file.upload_time,
                index=index,
                requires_python=file.requires_python,
                is_yanked=file.is_yanked,
                has_metadata=bool(file.has_metadata),
            )
            for file in page.packages
        ]

    def check_refusals(self, *, strict: bool = True) -> None:
        """An index that has served nothing and answers 403 may be hiding packages that another index has too.

        A command that chooses no package is not `strict`, and goes on without such an extra index.
        """
        for index in sorted(self._forbade - self._answered):
            if without_login(index) not in self._settings.indexes_that_forbid and self._is_closed(index):
                problem = f"{index} answered 403 Forbidden to every request, so no package can come from it."
                if strict or index == self.main:
                    raise UnavailableError(problem, _REFUSAL_REMEDY)
                self._store.site.progress.note(f"warning: {problem} {_REFUSAL_REMEDY}")
            self._answered.add(index)

    def _is_closed(self, index: str) -> bool:
        """A copy of PyTorch's index may have no front page, and a lock never asks it for the base's torch."""
        with self._store.get(f"{index.rstrip('/')}/", tolerated=(403, 404)) as front_page:
            return not front_page.ok and not self.files(index, "torch")


def _twins(these: Sequence[OfferedFile], those: Sequence[OfferedFile]) -> Iterator[tuple[OfferedFile, ...]]:
    """The pairs that have one hash, or one name where a hash is not given."""
    for this in these:
        for that in those:
            has_hashes = this.sha256 and that.sha256
            if this.sha256 == that.sha256 if has_hashes else this.file.lower() == that.file.lower():
                yield this, that
