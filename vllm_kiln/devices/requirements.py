"""Read requirements as pip does: its files, and the entries that name a place and not a release on an index."""

import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from vllm_kiln._util.user_files import without_long_gaps
from vllm_kiln.errors import UsageError

ARCHIVES = (".whl", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")
_DEEPEST_INCLUDE = 16
# pip's options, by the names that the parser gives them.
_OPTIONS_READ_HERE = (
    "index_url",
    "extra_index_urls",
    "find_links",
    "requirements",
    "constraints",
    "editables",
    "hashes",
)
_OPTION_NAMES = {
    "trusted_hosts": "trusted_host",
    "use_features": "use_feature",
    "install_options": "install_option",
    "global_options": "global_option",
}
_NAMED = re.compile(r"(?P<name>[A-Za-z0-9][\w.-]*)\s*(?:\[(?P<extras>[\w,. -]*)\])?\s*@\s*(?P<place>.+)")
_EGG = re.compile(r"://.*[#&]egg=(?P<name>[\w.-]+)(?:\[(?P<extras>[\w,.-]*)\])?")
_UNNAMED = re.compile(r"(?P<place>.+?)(?:\[(?P<extras>[\w,. -]*)\])?")


def _is_place(text: str) -> bool:
    return "/" in text or "\\" in text or text.startswith(".") or text.endswith(ARCHIVES)


@dataclass(frozen=True)
class Direct:
    """A package that is named by its place: a path, an address, or `git+ADDRESS@REF`."""

    place: str
    name: str = ""
    extras: tuple[str, ...] = ()
    marker: str = ""

    @classmethod
    def of(cls, entry: str) -> "Direct | None":
        """None for any other entry. A bad marker raises ValueError."""
        with suppress(InvalidRequirement):
            if not (Requirement(entry).url or entry.endswith(ARCHIVES)):
                return None
        text, *marker = re.split(r"\s;\s*|;\s+", entry, maxsplit=1)
        found = _NAMED.fullmatch(text.strip()) or _UNNAMED.fullmatch(text.strip())
        if not found or not _is_place(found["place"]):
            return None
        name = found.groupdict().get("name") or ""
        extras = found["extras"] or ""
        egg = _EGG.search(text)
        if egg:
            name = name or egg["name"]
            extras = extras or egg["extras"] or ""
        return cls(
            place=found["place"],
            name=canonicalize_name(name),
            extras=tuple(re.findall(r"[\w.-]+", extras)),
            marker=str(Marker(marker[0])) if marker else "",
        )

    def __str__(self) -> str:
        extras = f"[{','.join(self.extras)}]" if self.extras else ""
        text = f"{self.name}{extras} @ {self.place}" if self.name else self.place + extras
        return f"{text} ; {self.marker}" if self.marker else text

    @property
    def is_local(self) -> bool:
        return "://" not in self.place

    @property
    def file_name(self) -> str:
        path = self.place if self.is_local else unquote(urlsplit(self.place).path).partition(".git@")[0]
        return posixpath.basename(path.rstrip("/"))

    @property
    def options(self) -> dict[str, str]:
        """What follows `#` in an address, such as `subdirectory` and `sha256`."""
        return {} if self.is_local else dict(parse_qsl(self.place.partition("#")[2]))


@dataclass(frozen=True)
class Option:
    """One of pip's options that neither includes a file nor names an index."""

    name: str
    names: frozenset[str]
    """The packages or hosts that it lists."""
    where: str


@dataclass
class Requirements:
    """Lines as they were written."""

    wanted: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    hashes: dict[str, list[str]] = field(default_factory=dict)
    """The only SHA-256 values that a package's file may have."""
    indexes: dict[str, str] = field(default_factory=dict)
    """Each address that an option names as a source of packages, and the line that does."""
    options: list[Option] = field(default_factory=list)


def _from_an_index(entry: str) -> str:
    Requirement(entry)
    return entry


def _other_options(parsed: Mapping[str, Any], where: str) -> Iterator[Option]:
    for key, value in parsed.items():
        if value and key not in _OPTIONS_READ_HERE:
            name = _OPTION_NAMES.get(key, key).replace("_", "-")
            listed = ",".join(value).split(",") if isinstance(value, list) else []
            yield Option(f"--{name}", frozenset(listed), where)


def read_requirements(
    name: str,
    text_of: Callable[[str], str | None],
    origin: str,
    checked: Callable[[str], str] = _from_an_index,
) -> Requirements:
    """`text_of` reads a path that is relative to `origin`, which may be a folder or an archive.

    `checked` returns what to keep of an entry, or raises ValueError.
    """
    reader = _FileReader(text_of, origin, checked)
    reader.read((name,), text_of(name) or "", is_constraint=False)
    return reader.found


class _FileReader:
    """Reads one requirements file and all that it includes. A `chain` is the files that lead to the current one."""

    def __init__(
        self, text_of: Callable[[str], str | None], origin: str, checked: Callable[[str], str]
    ) -> None:
        self.found = Requirements()
        self._text_of = text_of
        self._origin = origin
        self._checked = checked
        self._done: set[tuple[str, bool]] = set()

    def read(self, chain: tuple[str, ...], text: str, *, is_constraint: bool) -> None:
        # The parser is slow to import.
        from pip_requirements_parser import OptionParsingError, TextLine, get_line_parser, preprocess

        parse_line = get_line_parser()
        for line in preprocess(without_long_gaps(text)):
            if not isinstance(line, TextLine):
                continue
            where = f"{self._origin}/{chain[-1]}: line {line.line_number}"
            try:
                requirement, options, _ = parse_line(line.line)
                for entry in filter(None, (requirement.strip(), *options.editables)):
                    self._add(entry, options.hashes, is_constraint=is_constraint)
            except (OptionParsingError, ValueError) as error:
                raise self._bad_line(where, error) from None
            for address in filter(None, (options.index_url, *options.extra_index_urls, *options.find_links)):
                self.found.indexes[address] = where
            self.found.options += _other_options(vars(options), where)
            for included in options.requirements:
                self._include(chain, included, where, is_constraint=False)
            for included in options.constraints:
                self._include(chain, included, where, is_constraint=True)

    def _add(self, entry: str, hashes: list[str] | None, *, is_constraint: bool) -> None:
        if is_constraint:
            entry = _from_an_index(entry)
            self.found.constraints.append(entry)
        else:
            entry = self._checked(entry)
            self.found.wanted.append(entry)
        if hashes and not Direct.of(entry):
            allowed = self.found.hashes.setdefault(canonicalize_name(Requirement(entry).name), [])
            allowed.extend(digest.removeprefix("sha256:") for digest in hashes)

    def _bad_line(self, where: str, error: Exception) -> UsageError:
        is_from_callers_check = type(error) is ValueError and self._checked is not _from_an_index
        if is_from_callers_check:
            problem = f"{where}: {error}"
        else:
            problem = f"{where} is not a requirement such as `orjson>=3`, nor one of pip's options."
        return UsageError(problem, "Correct that line.")

    def _include(self, chain: tuple[str, ...], typed: str, where: str, *, is_constraint: bool) -> None:
        if "://" in typed:
            raise UsageError(
                f"{where} includes a URL.", "Save that file beside this one, and include its path."
            )
        path = posixpath.normpath(posixpath.join(posixpath.dirname(chain[-1]), typed))
        longer_chain = (*chain, path)
        if path in chain or len(chain) == _DEEPEST_INCLUDE:
            raise UsageError(f"{where}: its includes never end: {' -> '.join(longer_chain)}.", "Remove one.")
        if (path, is_constraint) in self._done:
            return
        self._done.add((path, is_constraint))
        text = self._text_of(path)
        if text is None:
            raise UsageError(f"{where} includes {path}, which is not there.", "Add it, or remove that line.")
        self.read(longer_chain, text, is_constraint=is_constraint)
