"""Places hunks in a text: at any line offset, but never with fuzz."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from .errors import MisfitError

_OPPOSITE = {"+": "-", "-": "+", " ": " "}


def decode(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def split_lines(text: str) -> list[str]:
    """Unlike str.splitlines, and like diff, breaks only at line feeds."""
    return io.StringIO(text, newline="\n").readlines()


@dataclass(frozen=True)
class Hunk:
    heading: str
    old_index: int
    new_index: int
    lines: tuple[str, ...]  # Each starts with " ", "-" or "+".

    @property
    def old(self) -> list[str]:
        return [line[1:] for line in self.lines if line[0] != "+"]

    @property
    def new(self) -> list[str]:
        return [line[1:] for line in self.lines if line[0] != "-"]

    def reverse(self) -> Hunk:
        lines = tuple(_OPPOSITE[line[0]] + line[1:] for line in self.lines)
        return Hunk(self.heading, self.new_index, self.old_index, lines)


def _nearest_first(expected: int, first: int, last: int) -> Iterator[int]:
    start = min(max(expected, first), last)
    for distance in range(max(start - first, last - start) + 1):
        yield start - distance
        yield start + distance


def _place(hunk: Hunk, lines: list[str], first: int, expected: int) -> int | None:
    old = hunk.old
    last = len(lines) - len(old)
    leads = hunk.lines[0][0] == " "
    trails = hunk.lines[-1][0] == " "
    candidates: Iterable[int] = _nearest_first(expected, first, last)
    # Context on one side only means that the hunk sits at that edge of the file.
    if not old:
        candidates = [expected]
    elif leads and not trails:
        candidates = [last]
    elif trails and not leads and hunk.old_index == 0:
        candidates = [0]
    for at in candidates:
        if first <= at <= last and lines[at : at + len(old)] == old:
            return at
    return None


def locate(hunks: Sequence[Hunk], text: str) -> list[int]:
    """The index of the line at which each hunk starts."""
    lines = split_lines(text.replace("\r\n", "\n"))
    found: list[int] = []
    first = 0
    offset = 0
    for number, hunk in enumerate(hunks, 1):
        at = _place(hunk, lines, first, hunk.old_index + offset)
        if at is None:
            present = set(lines)
            gone = next((line for line in hunk.old if line not in present), None)
            cause = f"the file has no line {gone.rstrip()!r}" if gone else "the lines around it have changed"
            raise MisfitError(f"hunk {number} of {len(hunks)} ({hunk.heading}) does not fit: {cause}")
        found.append(at)
        first = at + len(hunk.old)
        offset = at - hunk.old_index
    return found


def apply_hunks(hunks: Sequence[Hunk], text: str) -> str:
    """Kept lines keep their endings, and added ones follow the file's first line."""
    lines = split_lines(text)
    ending = "\r\n" if lines and lines[0].endswith("\r\n") else "\n"
    result: list[str] = []
    position = 0
    for hunk, at in zip(hunks, locate(hunks, text), strict=True):
        result += lines[position:at]
        position = at
        for line in hunk.lines:
            if line[0] == "+":
                result.append(line[1:].replace("\n", ending))
                continue
            if line[0] == " ":
                result.append(lines[position])
            position += 1
    return "".join(result + lines[position:])


def _fit(hunks: Sequence[Hunk], text: str) -> tuple[int, int] | None:
    """Lower is better: nearest to the stated lines, then most lines matched."""
    try:
        places = locate(hunks, text)
    except MisfitError:
        return None
    distance = sum(abs(at - hunk.old_index) for hunk, at in zip(hunks, places, strict=True))
    return distance, -sum(len(hunk.old) for hunk in hunks)


def is_applied(hunks: Sequence[Hunk], text: str) -> bool:
    """In repetitive code a diff can fit both ways; then the better fit decides."""
    forward = _fit(hunks, text)
    backward = _fit([hunk.reverse() for hunk in hunks], text)
    if forward and not all(hunk.new for hunk in hunks):
        return False  # A deletion without context can be undone anywhere, which proves nothing.
    return backward is not None and (forward is None or backward < forward)
