"""Read Dockerfile text the way a builder does, far enough to know where each instruction ends."""

from __future__ import annotations

import re
from dataclasses import dataclass

_KEYWORDS = re.compile(
    "ADD|ARG|CMD|COPY|ENTRYPOINT|ENV|EXPOSE|FROM|HEALTHCHECK|LABEL|MAINTAINER|ONBUILD|RUN|SHELL|STOPSIGNAL|USER"
    "|VOLUME|WORKDIR"
)
_CONTINUATION = re.compile(r"\\[ \t]*$")
_WORD = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\\.|\S)+""")
_HERE_DOCUMENT = re.compile(r"\d*<<(-?)([^<]+)")


@dataclass(frozen=True)
class Instruction:
    keyword: str
    words: list[str]

    @property
    def names(self) -> list[str]:
        """The variables or labels that ENV or LABEL sets, in the `NAME=VALUE` or the `NAME VALUE` form."""
        pairs = self.words if self.words and "=" in self.words[0] else self.words[:1]
        return [pair.partition("=")[0].strip("\"'") for pair in pairs]


def read_instructions(text: str) -> tuple[list[Instruction], str]:
    """Return the instructions, and the text in a form that anything can follow. Raise ValueError if there is none."""
    lines = text.removesuffix("\n").split("\n")
    remaining = iter(enumerate(lines))
    significant = ((n, line) for n, line in remaining if line.strip() and not line.lstrip().startswith("#"))
    instructions = []
    for number, line in significant:
        whole = _CONTINUATION.sub("", line)
        while _CONTINUATION.search(line):
            if following := next(significant, None):
                number, line = following
                whole += _CONTINUATION.sub("", line)
            else:  # As at the end of a Dockerfile, the instruction ends here.
                lines[number], line = line.rstrip("\\ \t"), ""
        keyword, *words = _WORD.findall(whole) or ["\\"]
        if not _KEYWORDS.fullmatch(keyword.upper()):
            raise ValueError(f"{whole.strip()[:80]!r} is not a Dockerfile instruction")
        instructions.append(Instruction(keyword.upper(), words))
        for strips_tabs, end in _here_documents(instructions[-1], lines[number + 1 :]):
            if not any((body.lstrip("\t") if strips_tabs else body) == end for _, body in remaining):
                raise ValueError(f"no line {end!r} ends the here-document of {whole.strip()[:80]!r}")
    return instructions, "\n".join([*lines, ""]) if text else ""


def _here_documents(instruction: Instruction, later_lines: list[str]) -> list[tuple[bool, str]]:
    found = []
    words = instruction.words if instruction.keyword in ("RUN", "COPY", "ADD", "ONBUILD") else []
    for word, following in zip(words, [*words[1:], ""], strict=False):
        # `<< EOF` is one only to newer builders, and `$(( 1 << 2 ))` looks the same.
        if word in ("<<", "<<-") and following.strip("\"'") in map(str.strip, later_lines):
            word += following
        if (start := _HERE_DOCUMENT.fullmatch(word)) and word != "<<-":
            found.append((bool(start[1]), start[2].strip("\"'\\")))
    return found
