"""Reads unified diffs, as diff, git and GitHub write them."""

from __future__ import annotations

import codecs
import re
from dataclasses import dataclass

from .errors import PatchError
from .hunks import Hunk, decode, encode, split_lines

_HUNK = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+(\d{1,9})(?:,(\d{1,9}))? @@")
_GIT_FIELD = re.compile(
    r"((?:old|new|new file|deleted file) mode|(?:rename|copy) (?:from|to)|(?:\w+ )?index) (.*)"
)
_BINARY = re.compile(r"GIT binary patch$|Binary files .* differ$")
_EPOCH = re.compile(r"1970-01-01 |1969-12-31 ")
_TIMESTAMP = re.compile(r"\t| +(?=\d{4}-\d\d-\d\d \d\d:)")
_REMAKE = "Make the diff again with `git diff` or `diff -u`."


@dataclass(frozen=True)
class FileChange:
    old: str | None  # None for a new file.
    new: str | None  # None for a deleted file.
    hunks: tuple[Hunk, ...] = ()
    copied: bool = False
    mode: str = ""
    unsupported: str = ""  # An error only if the file is in the package.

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


def _name(line: str) -> str | None:
    name, *stamp = _TIMESTAMP.split(line[4:].rstrip(), maxsplit=1)
    # `diff -N` marks an absent file with the time zero.
    return None if name == "/dev/null" or (stamp and _EPOCH.match(stamp[0])) else _unquote(name)


def _without_prefix(name: str | None) -> str | None:
    return name and re.sub(r"^(\./)*([ab]/)?", "", name)


def _common_name(old: str, new: str) -> str:
    """The one file that two names mean, as in x.py.orig and x.py, or old/vllm/x.py and new/vllm/x.py."""
    (old_top, _, old_rest), (new_top, _, new_rest) = old.partition("/"), new.partition("/")
    if old_top != new_top and old_rest == new_rest and "/" in new_rest:
        shorter, longer = sorted((old_top, new_top), key=len)
        is_backup = shorter.isidentifier() and longer.startswith(shorter)
        return f"{shorter}/{new_rest}" if is_backup and not new_rest.startswith(f"{shorter}/") else new_rest
    return old if new.startswith(old) else new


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
                found.append(self.plain_change(renames=False))
            elif _BINARY.match(line):
                raise self.error("binary files cannot be patched")
            elif line.startswith("@@ -"):
                raise self.error("this hunk has no `---` and `+++` lines before it")
            else:
                self.take()
        return found

    def git_change(self) -> FileChange:
        names = self.take().removeprefix("diff --git ").rstrip("\n")
        fields = {}
        while match := _GIT_FIELD.match(self.peek()):
            fields[match[1]] = match[2]
            self.take()
        # Unless the file moves, the line holds two names of the same length.
        name = _without_prefix(_unquote(names[len(names) // 2 + 1 :]))
        old, new = (
            (None if "new file mode" in fields else name),
            (None if "deleted file mode" in fields else name),
        )
        hunks: tuple[Hunk, ...] = ()
        unsupported = ""
        if self.at_names():
            plain = self.plain_change(renames=True)
            old, new, hunks = plain.old, plain.new, plain.hunks
        elif _BINARY.match(self.peek()):
            self.take()
            unsupported = "a binary file"
        for verb in ("rename", "copy"):
            if f"{verb} from" in fields and f"{verb} to" in fields:
                old, new = _unquote(fields[f"{verb} from"]), _unquote(fields[f"{verb} to"])
        modes = {value.rpartition(" ")[2] for key, value in fields.items() if key.endswith(("mode", "index"))}
        if modes & {"120000", "160000"}:
            unsupported = "a symlink or submodule"
        mode = fields.get("new file mode") or fields.get("new mode", "")
        return FileChange(old, new, hunks, "copy from" in fields, mode, unsupported)

    def plain_change(self, renames: bool) -> FileChange:
        old, new = _name(self.take()), _name(self.take())
        if old and new and not renames:
            old, new = _without_prefix(old), _without_prefix(new)
            old = new = _common_name(old or "", new or "")
        else:
            old, new = _without_prefix(old), _without_prefix(new)
        hunks = []
        while self.peek().startswith("@@"):
            hunks.append(self.hunk())
        if not hunks or not (old or new):
            raise self.error("a file's name and a hunk that starts with `@@` are expected")
        return FileChange(old, new, tuple(hunks))

    def hunk(self) -> Hunk:
        match = _HUNK.match(self.peek())
        if not match:
            raise self.error("a hunk must start like `@@ -1,3 +1,4 @@`")
        self.take()
        old_count, new_count = int(match[2] or 1), int(match[4] or 1)
        lines = self.hunk_lines(old_count, new_count)
        while self.peek() == "\n":
            self.take()
        is_signature = self.peek() in ("-- \n", "--\n") and self.peek(1)[:1].isalnum()
        if not lines or (
            self.peek().startswith((" ", "+", "-")) and not is_signature and not self.at_names()
        ):
            raise self.error(f"the hunk is longer than its heading {match[0]} says")
        # An empty side names the line before it.
        old_index, new_index = int(match[1]) - bool(old_count), int(match[3]) - bool(new_count)
        return Hunk(match[0], max(old_index, 0), max(new_index, 0), tuple(lines))

    def hunk_lines(self, old_left: int, new_left: int) -> list[str]:
        lines = []
        while old_left or new_left:
            line = self.peek()
            # Editors strip the space from blank context lines, and drop those that end the file.
            if line == "\n" or (not line and old_left == new_left <= 2):
                line = " \n"
            old_left -= line[:1] in (" ", "-")
            new_left -= line[:1] in (" ", "+")
            if line[:1] not in (" ", "+", "-") or min(old_left, new_left) < 0:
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
    if not changes:
        raise PatchError(f"it holds no unified diff. {_REMAKE}")
    return changes
