"""Read the site's Python indexes, and decide which of them may supply a package."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatchcase
from functools import cache
from http import HTTPStatus
from itertools import product

from packaging.version import InvalidVersion, Version

from vllm_kiln.downloads.store import LOGIN_REMEDY, TIMEOUT, Store, explaining_failures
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


_Pair = tuple[OfferedFile, OfferedFile]


def by_version(files: Sequence[OfferedFile]) -> dict[Version, list[OfferedFile]]:
    found: dict[Version, list[OfferedFile]] = {}
    for file in files:
        with suppress(InvalidVersion):
            found.setdefault(Version(file.version), []).append(file)
    return found


class Indexes:
    """Remembers each page, so that all the steps of one lock see the same files."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._settings = store.site.settings
        self._answered: set[str] = set()
        self._forbade: set[str] = set()
        self._public: set[str] = set()
        self.files = cache(self._read_page)
        self.suppliers = cache(self._choose_suppliers)
        self.contested: set[str] = set()
        """The names that a later index has too, perhaps for another package. Only the first index supplies them."""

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
        """The indexes to search, in order. The longest pattern that matches the name ties it to one index."""
        settings = self._settings
        if settings.no_index:
            return []
        if name in settings.package_indexes:
            return [settings.package_indexes[name]]
        patterns = [pattern for pattern in settings.package_indexes if fnmatchcase(name, pattern)]
        if patterns:
            return [settings.package_indexes[max(patterns, key=len)]]
        return list(dict.fromkeys((*settings.extra_python_indexes, self.main)))

    def having(self, name: str) -> list[str]:
        return [index for index in self.searched_for(name) if self.files(index, name)]

    def _choose_suppliers(self, name: str) -> list[str]:
        """The first index that has the name, passing over those that only copy a later one."""
        indexes = self.having(name)
        if self._settings.index_strategy != FIRST_INDEX:
            return indexes
        if name in self._public:
            return [self.main]
        while any(self._only_copies(indexes[0], later, name) for later in indexes[1:]):
            del indexes[0]
        if len(indexes) > 1:
            self.contested.add(name)
        return indexes[:1]

    def skip_old_releases(self, name: str, asker: str) -> bool:
        """What a public package asks for is public, so another index's older releases of it are only stale copies."""
        if name not in self.contested:
            return False
        if asker != "vllm" and self.suppliers(asker) != [self.main]:
            return False
        theirs = by_version(self.files(self.suppliers(name)[0], name))
        public = by_version(self.files(self.main, name))
        if not public or any(version.local or version >= max(public) for version in theirs):
            return False
        self.contested.remove(name)
        self._public.add(name)
        self.suppliers.cache_clear()
        return True

    def _only_copies(self, index: str, original: str, name: str) -> bool:
        copies = by_version(self.files(index, name))
        originals = by_version(self.files(original, name))
        if not copies:
            return True
        for version, files in copies.items():
            if not _matching_pairs(files, originals.get(version, [])):
                return False
        # Where an index gives no hashes, only the newest release is downloaded to compare it.
        newest = max(copies)
        return self.share_a_file(copies[newest], originals[newest])

    def share_a_file(self, these: Sequence[OfferedFile], those: Sequence[OfferedFile]) -> bool:
        pairs = _matching_pairs(these, those)
        if not pairs:
            return False
        this, that = min(pairs, key=_downloads_to_compare)
        return self._sha256_of(this) == self._sha256_of(that)

    def _sha256_of(self, file: OfferedFile) -> str:
        return file.sha256 or self._store.download(file.address, None)

    def how_to_choose(self, names: Sequence[str]) -> str:
        lines = ["Say in kiln.toml which index each must come from:", "  [mirrors.python_packages]"]
        for name in names:
            chosen = self.suppliers(name)[0]
            others = ", ".join(f'"{without_login(index)}"' for index in self.having(name) if index != chosen)
            lines.append(f'  "{name}" = "{without_login(chosen)}"  # or {others}')
        return "\n".join(lines)

    def _read_page(self, index: str, name: str) -> list[OfferedFile]:
        import pypi_simple  # Both are slow to import.
        import requests

        with explaining_failures(index):
            try:
                client = pypi_simple.PyPISimple(index, session=self._store.session)
                page = client.get_project_page(name, TIMEOUT)
            except pypi_simple.NoSuchProjectError:
                return []
            except requests.HTTPError as error:
                # An index that is kept in a storage bucket answers 403 for every name that it lacks.
                if not self.are_several or error.response.status_code != HTTPStatus.FORBIDDEN:
                    raise
                self._forbade.add(index)
                return []
            except (pypi_simple.UnsupportedContentTypeError, ValueError):
                remedy = "An index's URL usually ends in /simple."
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


def _matching_pairs(these: Sequence[OfferedFile], those: Sequence[OfferedFile]) -> list[_Pair]:
    return [(this, that) for this, that in product(these, those) if _seem_the_same(this, that)]


def _seem_the_same(this: OfferedFile, that: OfferedFile) -> bool:
    """By their hashes, or by their names where an index gives no hash."""
    if this.sha256 and that.sha256:
        return this.sha256 == that.sha256
    return this.file.lower() == that.file.lower()


def _downloads_to_compare(pair: _Pair) -> int:
    return len([file for file in pair if not file.sha256])
