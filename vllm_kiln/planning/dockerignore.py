"""Match paths against a .dockerignore, by the rules of Docker's own matcher, moby/patternmatcher."""

import posixpath
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from vllm_kiln._util.user_files import read_text
from vllm_kiln.errors import UsageError

_PIECE = re.compile(r"\*\*/?|\\.|\[(?:\\.|[^\]\\])+\]|.")


@dataclass(frozen=True)
class Pattern:
    text: str
    regex: re.Pattern[str]
    is_exception: bool


@dataclass(frozen=True)
class Verdict:
    is_ignored: bool
    matched: frozenset[int]
    """The patterns, by number, that matched the path or a folder above it."""


TOP = Verdict(is_ignored=False, matched=frozenset())
"""The verdict on the context's own folder."""


@dataclass(frozen=True)
class Dockerignore:
    patterns: Sequence[Pattern]

    @classmethod
    def read(cls, *candidates: Path) -> "Dockerignore":
        """Read the first of these files that exists."""
        for file in candidates:
            if file.is_file():
                lines = read_text(file).split("\n")
                return cls([_pattern(line, file) for line in lines if line.strip() and line[0] != "#"])
        return cls([])

    def judge(self, path: str, folder: Verdict) -> Verdict:
        """`folder` is the verdict on the folder that contains the path."""
        is_ignored = False
        matched = set(folder.matched)
        for number, pattern in enumerate(self.patterns):
            # Docker does not try a pattern that could change nothing, and so does not remember it for a folder.
            could_change = pattern.is_exception == is_ignored
            if could_change and pattern.regex.fullmatch(path):
                matched.add(number)
            if number in matched:
                is_ignored = not pattern.is_exception
        return Verdict(is_ignored, frozenset(matched))

    def may_keep_inside(self, folder: str) -> bool:
        """Whether an ignored folder must still be searched."""
        return any(may_reach(pattern.text, folder) for pattern in self.patterns if pattern.is_exception)


def may_reach(pattern: str, path: str) -> bool:
    """Whether the pattern may match the path, a folder above it, or anything inside it. In doubt, it may."""
    for wanted, part in zip(pattern.split("/"), path.split("/"), strict=False):
        if re.search(r"\*\*|[$\[\\]", wanted):
            return True
        if not fnmatchcase(part, wanted):
            return False
    return True


def _pattern(line: str, file: Path) -> Pattern:
    text = line.strip()
    is_exception = text.startswith("!")
    text = text.removeprefix("!").strip()
    try:
        if not text:
            raise re.error("it names no path")
        text = posixpath.normpath(text).lstrip("/")
        # Python warns about sets such as [a||b], which it reads as Docker does.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            regex = re.compile(_as_regex(text), re.DOTALL)
    except re.error as error:
        raise UsageError(
            f"{file}: {line.strip()!r} is no pattern: {error.msg}.", "Correct that line, or remove it."
        ) from None
    return Pattern(text, regex, is_exception)


def _as_regex(pattern: str) -> str:
    if re.fullmatch(r"\*\*[^/*?\[\]\\][^*?\[\]\\]*", pattern):  # Docker takes `**.log` as any ending.
        return f".*{re.escape(pattern[2:])}"
    pieces = _PIECE.findall(pattern)
    regex = ""
    for number, piece in enumerate(pieces, 1):
        if piece.startswith("**"):
            regex += ".*" if number == len(pieces) else "(.*/)?"
        elif piece == "*":
            regex += "[^/]*"
        elif piece == "?":
            regex += "[^/]"
        elif piece in ("[", "\\"):
            raise re.error(f"its {piece} is not finished")
        elif piece.startswith("["):
            regex += piece
        else:
            regex += re.escape(piece[-1])
    return regex
