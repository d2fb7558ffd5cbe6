"""Split Dockerfile text into instructions, as Docker's parser does."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass

_KEYWORDS = re.compile(
    "ADD|ARG|CMD|COPY|ENTRYPOINT|ENV|EXPOSE|FROM|HEALTHCHECK|LABEL|MAINTAINER|ONBUILD|RUN|SHELL|STOPSIGNAL|USER"
    "|VOLUME|WORKDIR"
)
_DIRECTIVE = re.compile(r"\s*#\s*(syntax|escape|check)\s*=\s*(.+?)\s*", re.IGNORECASE)
_HERE_DOCUMENT = re.compile(r"\d*<<(-?)([^<]+)")
BACKSLASH = "\\"


class InstructionError(ValueError):
    """The text is no list of whole instructions."""


@dataclass(frozen=True)
class Instruction:
    keyword: str
    words: list[str]
    text: str
    """The instruction on one line, without its here-documents."""
    lines: range
    """The lines that `text` was joined from. The first line of a file is 0."""
    has_here_document: bool

    @property
    def names(self) -> list[str]:
        """The variables or labels that ENV or LABEL sets, in the `NAME=VALUE` or the `NAME VALUE` form."""
        has_pairs = bool(self.words) and "=" in self.words[0]
        pairs = self.words if has_pairs else self.words[:1]
        return [pair.partition("=")[0].strip("\"'") for pair in pairs]

    @property
    def flags(self) -> list[str]:
        """Only those before the first argument belong to the instruction. Later ones are its command's."""
        flags = []
        for word in self.words:
            if not word.startswith("--"):
                break
            flags.append(word)
        return flags

    @property
    def arguments(self) -> list[str]:
        """What follows the flags, which is a JSON list or else plain words."""
        words = self.words[len(self.flags) :]
        with suppress(ValueError):
            parsed = json.loads(" ".join(words))
            if isinstance(parsed, list):
                return [str(word) for word in parsed]
        return words


def read_directives(text: str) -> dict[str, str]:
    """The lines such as `# syntax=...`, in order. They count only at the very top."""
    directives: dict[str, str] = {}
    for line in text.split("\n"):
        found = _DIRECTIVE.fullmatch(line)
        if not found:
            break
        name = found[1].lower()
        if name in directives:
            raise InstructionError(f"it has two `# {name}=` lines")
        directives[name] = found[2]
    if directives.get("escape", BACKSLASH) not in (BACKSLASH, "`"):
        raise InstructionError("its `# escape=` line must name a backslash or a backtick")
    return directives


def read_instructions(text: str, escape: str = BACKSLASH) -> tuple[list[Instruction], str]:
    """Return the instructions, and the text in a form that anything can follow."""
    if "\0" in text:
        raise InstructionError("it contains a NUL character")
    if not text:
        return [], ""
    lines = text.removesuffix("\n").split("\n")
    instructions = []
    first = _next_significant(lines, 0)
    while first < len(lines):
        whole, end = _join_continued(lines, first, escape)
        keyword, *words = _split_words(whole, escape) or [escape]
        keyword = keyword.upper()
        if not _KEYWORDS.fullmatch(keyword):
            raise InstructionError(f"{whole[:80]!r} is not a Dockerfile instruction")
        documents = _here_documents(keyword, words, lines[end:])
        instructions.append(Instruction(keyword, words, whole, range(first, end), bool(documents)))
        for strips_tabs, marker in documents:
            body = [line.lstrip("\t") if strips_tabs else line for line in lines[end:]]
            if marker not in body:
                raise InstructionError(f"no line {marker!r} ends the here-document of {whole[:80]!r}")
            end += body.index(marker) + 1
        first = _next_significant(lines, end)
    return instructions, "\n".join(lines) + "\n"


def _next_significant(lines: list[str], start: int) -> int:
    """The next line that is neither empty nor a comment, or else the number of lines."""
    for number in range(start, len(lines)):
        line = lines[number].strip()
        if line and not line.startswith("#"):
            return number
    return len(lines)


def _join_continued(lines: list[str], first: int, escape: str) -> tuple[str, int]:
    """Return one instruction's text and the line after it. A continuation with no sequel is taken out of `lines`."""
    whole = ""
    number = first
    while lines[number].rstrip(" \t").endswith(escape):
        whole += lines[number].rstrip(" \t").removesuffix(escape)
        following = _next_significant(lines, number + 1)
        if following == len(lines):
            lines[number] = lines[number].rstrip(f"{escape} \t")
            return whole.strip(), number + 1
        number = following
    return (whole + lines[number]).strip(), number + 1


def _split_words(text: str, escape: str) -> list[str]:
    mark = re.escape(escape)
    return re.findall(rf"""(?:"(?:{mark}.|[^"{mark}])*"|'[^']*'|{mark}.|\S)+""", text)


def _here_documents(keyword: str, words: list[str], later_lines: list[str]) -> list[tuple[bool, str]]:
    """For each: whether leading tabs are dropped, and the line that ends it."""
    if keyword not in ("RUN", "COPY", "ADD", "ONBUILD"):
        return []
    found = []
    for word, following in zip(words, [*words[1:], ""], strict=False):
        # `<< EOF` is one only to newer builders, and `$(( 1 << 2 ))` looks the same.
        if word in ("<<", "<<-") and following.strip("\"'") in map(str.strip, later_lines):
            word += following
        start = _HERE_DOCUMENT.fullmatch(word)
        if start and word != "<<-":
            found.append((bool(start[1]), start[2].strip("\"'\\")))
    return found
