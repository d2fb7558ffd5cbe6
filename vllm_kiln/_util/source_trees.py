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

    A `fetched` tree holds only what was committed, and its links may not reach this machine's own files.
    """
    tree, top = SourceTree(), root.resolve()
    asks_git = not (fetched or with_ignored)
    ignored = _ignored_by_git(top) if asks_git else set()
    pending: list[tuple[str, tuple[Path, ...]]] = [("", (top,))]
    while pending:
        prefix, trail = pending.pop()
        entries = _entries(trail[-1])
        if prefix and not entries:
            tree.empty_folders.append(prefix.removesuffix("/"))
        for entry in entries:
            name, is_link = prefix + entry.name, os.path.islink(entry)
            if entry.name in SKIPPED_FOLDERS or entry in ignored:
                tree.ignored += [] if entry.name in SKIPPED_FOLDERS else [name]
                continue
            target = Path(os.path.realpath(entry)) if is_link else entry
            if is_link and os.path.exists(target) and ignored.intersection((target, *target.parents)):
                tree.links_to_ignored.append(name)
            elif is_link and (fault := _link_fault(target, trail, fetched)):
                tree.notices.append(f"{root / name} is left out of the build: it links to {fault}.")
            elif os.path.isfile(target):
                tree.files[name] = target
            elif os.path.isdir(target):
                if asks_git and (is_link or os.path.exists(target / ".git")):
                    ignored |= _ignored_by_git(target)
                pending.append((f"{name}/", (*trail, target)))
            else:
                tree.notices.append(f"{root / name} is left out of the build: it is no file or folder.")
    if not tree.files and ignored:
        raise AllIgnoredError(
            f"git ignores every file in {root}.", "What git ignores stays out. Correct the .gitignore."
        )
    lists = map(sorted, (tree.empty_folders, tree.notices, tree.ignored, tree.links_to_ignored))
    return SourceTree(dict(sorted(tree.files.items())), *lists)


def _entries(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError as error:
        raise UsageError(
            f"{folder}: cannot be read: {error.strerror}.", "Make it readable, or have git ignore it."
        ) from None


def _link_fault(target: Path, trail: tuple[Path, ...], fetched: bool) -> str:
    if not os.path.exists(target):
        return "nothing"
    if any(folder.is_relative_to(target) for folder in trail):
        return "a folder that holds the link itself"
    return "something outside the tree" if fetched and not target.is_relative_to(trail[0]) else ""


def _ignored_by_git(folder: Path) -> set[Path]:
    """Only what lies inside. The user asked for the folder itself, even if git ignores that."""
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
    paths = (top / line[3:] for line in os.fsdecode(status.stdout).split("\0") if line.startswith("!! "))
    return {path for path in paths if not folder.is_relative_to(path)}


def _is_top_of_clone(folder: Path) -> bool:
    return os.path.isfile(folder / ".git") or os.path.isfile(folder / ".git/HEAD")
