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
# By the parser's names for them.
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
_UNNAMED = re.compile(r"(?P<place>.+?)(?:\[(?P<extras>[\w,. -]*)\])?")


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
        if not found or not (re.search(r"[/\\]|^\.", found["place"]) or found["place"].endswith(ARCHIVES)):
            return None
        egg = re.search(r"://.*[#&]egg=([\w.-]+)(?:\[([\w,.-]*)\])?", text)
        name = found.groupdict().get("name") or (egg[1] if egg else "")
        extras = re.findall(r"[\w.-]+", found["extras"] or (egg and egg[2]) or "")
        return cls(
            found["place"], canonicalize_name(name), tuple(extras), str(Marker(*marker)) if marker else ""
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
    from pip_requirements_parser import OptionParsingError, TextLine, get_line_parser, preprocess

    found, parse_line = Requirements(), get_line_parser()
    done: set[tuple[str, bool]] = set()

    def read(chain: tuple[str, ...], text: str, is_constraint: bool) -> None:
        for line in (line for line in preprocess(without_long_gaps(text)) if isinstance(line, TextLine)):
            where = f"{origin}/{chain[-1]}: line {line.line_number}"
            try:
                requirement, options, _ = parse_line(line.line)
                for entry in filter(None, (requirement.strip(), *options.editables)):
                    entry = (_from_an_index if is_constraint else checked)(entry)
                    (found.constraints if is_constraint else found.wanted).append(entry)
                    if options.hashes and not Direct.of(entry):
                        allowed = found.hashes.setdefault(canonicalize_name(Requirement(entry).name), [])
                        allowed += [it.removeprefix("sha256:") for it in options.hashes]
            except (OptionParsingError, ValueError) as error:
                is_ours = type(error) is ValueError and checked is not _from_an_index
                raise UsageError(
                    f"{where}: {error}"
                    if is_ours
                    else f"{where} is not a requirement such as `orjson>=3`, nor one of pip's options.",
                    "Correct that line.",
                ) from None
            for address in filter(None, (options.index_url, *options.extra_index_urls, *options.find_links)):
                found.indexes[address] = where
            found.options += _other_options(vars(options), where)
            for included in options.requirements:
                include(chain, included, where, is_constraint=False)
            for included in options.constraints:
                include(chain, included, where, is_constraint=True)

    def include(chain: tuple[str, ...], typed: str, where: str, *, is_constraint: bool) -> None:
        path = posixpath.normpath(posixpath.join(posixpath.dirname(chain[-1]), typed))
        if "://" in typed:
            raise UsageError(
                f"{where} includes an address.", "Save that file beside this one, and include its path."
            )
        if path in chain or len(chain) == _DEEPEST_INCLUDE:
            raise UsageError(
                f"{where}: its includes never end: {' -> '.join((*chain, path))}.", "Remove one."
            )
        if (path, is_constraint) not in done:
            done.add((path, is_constraint))
            text = text_of(path)
            if text is None:
                raise UsageError(
                    f"{where} includes {path}, which is not there.", "Add it, or remove that line."
                )
            read((*chain, path), text, is_constraint)

    read((name,), text_of(name) or "", is_constraint=False)
    return found
