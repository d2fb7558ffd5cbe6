"""Reads unified diffs, as diff, git and GitHub write them, and writes them as git does."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .errors import PatchError
from .hunks import Hunk, decode, encode, split_lines

_HUNK = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+(\d{1,9})(?:,(\d{1,9}))? @@")
_GIT_FIELD = re.compile(
    r"((?:old|new|new file|deleted file) mode|(?:rename|copy) (?:from|to)|(?:\w+ )?index) (.*)"
)
_GIT_NAMES = re.compile(r'("[^"]*"|\S+) ("[^"]*"|\S+)')
_BINARY = re.compile(r"GIT binary patch$|Binary files (.*) differ$")
_EPOCH = re.compile(r"1970-01-01 |1969-12-31 ")
_TIMESTAMP = re.compile(r"\t|(?<! ) +(?=\d{4}-\d\d-\d\d \d\d:)")
_REMAKE = "Make the diff again with `git diff` or `diff -u`."


@dataclass(frozen=True)
class FileChange:
    old: str | None  # None for a new file.
    new: str | None  # None for a deleted file.
    hunks: tuple[Hunk, ...] = ()
    copied: bool = False
    mode: str = ""
    unsupported: str = ""  # An error only if the file is in the package.
    names: tuple[str, str] | None = None  # What each side calls the file, even where it is absent.
    old_mode: str = ""

    @property
    def paths(self) -> list[str]:
        return [path for path in dict.fromkeys((self.old, self.new)) if path is not None]


def _unquote(name: str) -> str:
    if len(name) < 2 or name[0] != '"' or name[-1] != '"':
        return name
    try:
        return decode(codecs.decode(encode(name[1:-1]), "unicode_escape").encode("latin-1"))
    except UnicodeError:
        raise PatchError(f"{name} is not a well-quoted path. {_REMAKE}") from None


def _name(line: str) -> tuple[str, bool]:
    """The name, and whether the file exists."""
    name, *stamp = _TIMESTAMP.split(line[4:].rstrip(), maxsplit=1)
    # `diff -N` marks an absent file with the time zero.
    return _unquote(name), name != "/dev/null" and not (stamp and _EPOCH.match(stamp[0]))


def _git_names(text: str) -> tuple[str, str]:
    """Names with spaces are not quoted. Unless the file moves, the two have the same length."""
    match = _GIT_NAMES.fullmatch(text)
    if match:
        return _unquote(match[1]), _unquote(match[2])
    middle = len(text) // 2
    return _unquote(text[:middle]), _unquote(text[middle + 1 :])


class _Reader:
    def __init__(self, text: str) -> None:
        self.lines = split_lines(text if text.endswith("\n") else text + "\n")
        self.position = 0

    def peek(self, ahead: int = 0) -> str:
        index = self.position + ahead
        return self.lines[index] if index < len(self.lines) else ""

    def take(self) -> str:
        self.position += 1
        return self.peek(-1)

    def error(self, problem: str) -> PatchError:
        return PatchError(f"line {min(self.position + 1, len(self.lines))}: {problem}. {_REMAKE}")

    def at_names(self) -> bool:
        return self.peek().startswith("--- ") and self.peek(1).startswith("+++ ")

    def changes(self) -> list[FileChange]:
        found = []
        while line := self.peek():
            if line.startswith("diff --git "):
                found.append(self.git_change())
            elif self.at_names():
                found.append(self.plain_change())
            elif binary := _BINARY.match(line):
                if " and " not in (binary[1] or ""):
                    raise self.error("binary files cannot be patched")
                old, new = map(_unquote, binary[1].split(" and ", 1))
                found.append(FileChange(old, new, unsupported="a binary file", names=(old, new)))
                self.take()
            elif line.startswith("@@ -"):
                raise self.error("this hunk has no `---` and `+++` lines before it")
            else:
                self.take()
        return found

    def git_change(self) -> FileChange:
        both = _git_names(self.take().removeprefix("diff --git ").rstrip("\n"))
        fields = {}
        while match := _GIT_FIELD.match(self.peek()):
            fields[match[1]] = match[2]
            self.take()
        names: tuple[str, str] | None = both
        old = None if "new file mode" in fields else both[0]
        new = None if "deleted file mode" in fields else both[1]
        hunks: tuple[Hunk, ...] = ()
        unsupported = ""
        if self.at_names():
            plain = self.plain_change()
            old = plain.old
            new = plain.new
            hunks = plain.hunks
            names = plain.names or both
        elif _BINARY.match(self.peek()):
            self.take()
            unsupported = "a binary file"
        for verb in ("rename", "copy"):
            if f"{verb} from" in fields and f"{verb} to" in fields:
                old = _unquote(fields[f"{verb} from"])
                new = _unquote(fields[f"{verb} to"])
                names = None
        modes = {value.rpartition(" ")[2] for key, value in fields.items() if key.endswith(("mode", "index"))}
        if modes & {"120000", "160000"}:
            unsupported = "a symlink or submodule"
        mode = fields.get("new file mode") or fields.get("new mode", "")
        old_mode = fields.get("deleted file mode") or fields.get("old mode", "")
        copied = "copy from" in fields
        return FileChange(old, new, hunks, copied, mode, unsupported, names, old_mode)

    def plain_change(self) -> FileChange:
        old, existed = _name(self.take())
        new, exists = _name(self.take())
        hunks = []
        while self.peek().startswith("@@"):
            hunks.append(self.hunk())
        if not hunks or not ((existed and old) or (exists and new)):
            raise self.error("a file's name and a hunk that starts with `@@` are expected")
        names = None if "/dev/null" in (old, new) else (old, new)
        return FileChange(old if existed else None, new if exists else None, tuple(hunks), names=names)

    def hunk(self) -> Hunk:
        match = _HUNK.match(self.peek())
        if not match:
            raise self.error("a hunk must start like `@@ -1,3 +1,4 @@`")
        self.take()
        old_count = int(match[2] or 1)
        new_count = int(match[4] or 1)
        lines = self.hunk_lines(old_count, new_count)
        while self.peek().isspace():
            self.take()
        is_signature = self.peek() in ("-- \n", "--\n") and self.peek(1)[:1].isalnum()
        goes_on = self.peek().startswith((" ", "+", "-")) and not is_signature and not self.at_names()
        if not lines or goes_on:
            raise self.error(f"the hunk is longer than its heading {match[0]} says")
        # A heading counts lines from 1, but for an empty side it gives the line before.
        old_index = int(match[1]) - 1 if old_count else int(match[1])
        new_index = int(match[3]) - 1 if new_count else int(match[3])
        return Hunk(match[0], max(old_index, 0), max(new_index, 0), tuple(lines))

    def hunk_lines(self, old_left: int, new_left: int) -> list[str]:
        lines = []
        while old_left or new_left:
            line = self.peek()
            # Editors strip the space from blank context lines, and drop those that end the file.
            if line == "\n" or (not line and old_left == new_left <= 2):
                line = " \n"
            sign = line[:1]
            if sign in (" ", "-"):
                old_left -= 1
            if sign in (" ", "+"):
                new_left -= 1
            if sign not in (" ", "+", "-") or min(old_left, new_left) < 0:
                raise self.error("the hunk's lines do not add up to the counts in its `@@` heading")
            self.take()
            if self.peek().startswith("\\"):
                self.take()
                line = line[:-1]
            lines.append(line)
        return lines


def parse_diff(text: str) -> list[FileChange]:
    """Every file's change, in order. Text between them, such as a commit's message, is ignored."""
    changes = _Reader(text).changes()
    if not changes and "\x1b[" in text:
        raise PatchError("it contains a terminal's colour codes. Make it again with `git diff --no-color`.")
    if not changes:
        raise PatchError(f"it contains no unified diff. {_REMAKE}")
    return changes


def _git_lines(change: FileChange) -> Iterator[str]:
    yield f"diff --git a/{change.old or change.new} b/{change.new or change.old}\n"
    if not (change.old and change.new):
        kind = "deleted" if change.old else "new"
        yield f"{kind} file mode {change.mode or change.old_mode or 100644}\n"
    elif change.old_mode and change.mode:
        yield f"old mode {change.old_mode}\nnew mode {change.mode}\n"
    if change.old and change.new and change.old != change.new:
        verb = "copy" if change.copied else "rename"
        yield f"{verb} from {change.old}\n{verb} to {change.new}\n"
    old = f"a/{change.old}" if change.old else "/dev/null"
    new = f"b/{change.new}" if change.new else "/dev/null"
    if change.unsupported:  # Its content is not text, or not known. Written like this, it stays unsupported.
        yield f"Binary files {old} and {new} differ\n"
        return
    if change.hunks:
        yield f"--- {old}\n+++ {new}\n"
    for hunk in change.hunks:
        yield f"{hunk.heading}\n"
        for line in hunk.lines:
            yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


def write_diff(changes: Sequence[FileChange]) -> str:
    return "".join(line for change in changes for line in _git_lines(change))
