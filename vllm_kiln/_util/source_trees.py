"""Which files of a user's source tree go into a build."""

import os
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from vllm_kiln._util.files import SKIPPED_FOLDERS
from vllm_kiln.errors import UnavailableError, UsageError, last_lines

_GIT_STATUS = (
    *("git", "--no-optional-locks", "status", "--porcelain", "-z", "--no-renames"),
    *("--ignored=matching", "--untracked-files=all", "--ignore-submodules=all", "--", "."),
)
_WITHOUT_GIT = "or give a copy of the tree that lies outside any repository."


class AllIgnoredError(UsageError):
    """git ignores every file of the tree."""


@dataclass
class SourceTree:
    files: dict[str, Path] = field(default_factory=dict)
    empty_folders: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    """One for each entry that had to be left out."""
    ignored: list[str] = field(default_factory=list)
    """What git ignores."""
    links_to_ignored: list[str] = field(default_factory=list)
    """Links that git does not ignore, to something that it does."""


def list_tree(root: Path, *, fetched: bool = False, with_ignored: bool = False) -> SourceTree:
    """Follow links, and leave out caches and, unless `with_ignored`, what git ignores.

    A `fetched` tree has only what was committed, and its links may not reach this machine's own files.
    """
    walk = _Walk(root, fetched=fetched, asks_git=not (fetched or with_ignored))
    found = walk.run()
    if not found.files and walk.ignored:
        raise AllIgnoredError(
            f"git ignores every file in {root}.", "What git ignores stays out. Correct the .gitignore."
        )
    return SourceTree(
        files=dict(sorted(found.files.items())),
        empty_folders=sorted(found.empty_folders),
        notices=sorted(found.notices),
        ignored=sorted(found.ignored),
        links_to_ignored=sorted(found.links_to_ignored),
    )


class _Walk:
    """A `trail` is the real path of each folder, from the top of the tree down to the one that is being read."""

    def __init__(self, root: Path, *, fetched: bool, asks_git: bool) -> None:
        self._root = root
        self._fetched = fetched
        self._asks_git = asks_git
        self._tree = SourceTree()
        top = root.resolve()
        self._pending: list[tuple[str, tuple[Path, ...]]] = [("", (top,))]
        self.ignored = _ignored_by_git(top) if asks_git else set()

    def run(self) -> SourceTree:
        while self._pending:
            prefix, trail = self._pending.pop()
            entries = _entries(trail[-1])
            if prefix and not entries:
                self._tree.empty_folders.append(prefix.removesuffix("/"))
            for entry in entries:
                self._visit(entry, prefix + entry.name, trail)
        return self._tree

    def _visit(self, entry: Path, name: str, trail: tuple[Path, ...]) -> None:
        if entry.name in SKIPPED_FOLDERS:
            return
        if entry in self.ignored:
            self._tree.ignored.append(name)
        elif os.path.islink(entry):
            self._follow_link(Path(os.path.realpath(entry)), name, trail)
        else:
            self._add(entry, name, trail, is_linked=False)

    def _follow_link(self, target: Path, name: str, trail: tuple[Path, ...]) -> None:
        if not os.path.exists(target):
            self._leave_out(name, "it links to nothing")
        elif self.ignored.intersection((target, *target.parents)):
            self._tree.links_to_ignored.append(name)
        elif any(folder.is_relative_to(target) for folder in trail):
            self._leave_out(name, "it links to a folder that contains the link itself")
        elif self._fetched and not target.is_relative_to(trail[0]):
            self._leave_out(name, "it links to something outside the tree")
        else:
            self._add(target, name, trail, is_linked=True)

    def _add(self, path: Path, name: str, trail: tuple[Path, ...], *, is_linked: bool) -> None:
        if os.path.isfile(path):
            self._tree.files[name] = path
        elif os.path.isdir(path):
            # Such a folder may belong to another repository than the top of the tree.
            if self._asks_git and (is_linked or os.path.exists(path / ".git")):
                self.ignored |= _ignored_by_git(path)
            self._pending.append((f"{name}/", (*trail, path)))
        else:
            self._leave_out(name, "it is no file or folder")

    def _leave_out(self, name: str, reason: str) -> None:
        self._tree.notices.append(f"{self._root / name} is left out of the build: {reason}.")


def _entries(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError as error:
        raise UsageError(
            f"{folder}: cannot be read: {error.strerror}.", "Make it readable, or have git ignore it."
        ) from None


def _ignored_by_git(folder: Path) -> set[Path]:
    """The ignored paths inside the folder. The user asked for the folder itself, even if git ignores that."""
    top = next(filter(_is_top_of_clone, (folder, *folder.parents)), None)
    if top is None:
        return set()
    problem = f"{folder} is in a git repository, and what git ignores must stay out of the build"
    if not shutil.which("git"):
        raise UnavailableError(f"{problem}, but git is not installed.", f"Install git, {_WITHOUT_GIT}")
    status = subprocess.run(_GIT_STATUS, cwd=folder, capture_output=True, check=False)
    if status.returncode:
        raise UnavailableError(
            f"{problem}, but git failed:\n{last_lines(os.fsdecode(status.stderr), 6)}",
            f"Make `git status` work there, {_WITHOUT_GIT}",
        )
    lines = os.fsdecode(status.stdout).split("\0")
    paths = [top / line.removeprefix("!! ") for line in lines if line.startswith("!! ")]
    return {path for path in paths if not folder.is_relative_to(path)}


def _is_top_of_clone(folder: Path) -> bool:
    return os.path.isfile(folder / ".git") or os.path.isfile(folder / ".git/HEAD")
