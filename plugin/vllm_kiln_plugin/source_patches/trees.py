"""Tries patches on a package in memory, so that nothing is written until all of them fit."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from .diffs import FileChange
from .errors import MisfitError, MissingError
from .hunks import apply_hunks, decode, encode, is_applied
from .patch_files import Patch
from .syntax import contains_results, syntax_problem


@dataclass
class Tree:
    """A package's folder under unsaved edits. Paths start with the package's name; None is no file."""

    folder: Path
    edits: dict[str, str | None] = field(default_factory=dict)
    compiles_each: bool = True  # Otherwise the caller asks `compiles` after the last patch.

    def fork(self) -> Tree:
        return replace(self, edits=dict(self.edits))

    def file(self, path: str) -> Path:
        return self.folder.resolve() / path.partition("/")[2]

    def read(self, path: str) -> str | None:
        if path in self.edits:
            return self.edits[path]
        file = self.file(path)
        if file.resolve() != file:
            raise MisfitError(f"{path} is reached through a symlink, which cannot be patched")
        if file.is_dir():
            raise MisfitError(f"{path} is a folder")
        return decode(file.read_bytes()) if file.exists() else None

    def compiles(self) -> bool:
        return not any(_new_syntax_problem(path, Tree(self.folder), self) for path in self.edits)

    def sha256(self, path: str) -> str | None:
        text = self.read(path)
        return None if text is None else hashlib.sha256(encode(text)).hexdigest()


def _new_syntax_problem(path: str, before: Tree, after: Tree) -> str:
    if not path.endswith(".py"):
        return ""
    problem = syntax_problem(after.read(path) or "")
    # A release may use syntax that is newer than the Python that checks it.
    if problem and syntax_problem(before.read(path) or ""):
        return ""
    return problem


def _make(change: FileChange, tree: Tree) -> None:
    text = tree.read(change.old) if change.old else ""
    if text is None:
        raise MissingError(f"{change.old} does not exist")
    if change.new and change.new != change.old and tree.read(change.new) is not None:
        raise MisfitError(f"{change.new} exists already")
    try:
        text = apply_hunks(change.hunks, text)
    except MisfitError as error:
        raise MisfitError(f"{change.paths[0]}: {error}") from None
    if change.new is None and text:
        raise MisfitError(f"{change.old} has lines that the patch does not delete")
    if change.old and not change.copied:
        tree.edits[change.old] = None
    if change.new:
        tree.edits[change.new] = text


def _undo(change: FileChange, tree: Tree) -> None:
    if change.new and change.old == change.new and not is_applied(change.hunks, tree.read(change.new) or ""):
        raise MisfitError(f"{change.new} does not contain the patch")
    if change.copied and change.old:
        tree.edits[change.old] = None  # Moving the copy back restores the original.
    hunks = tuple(hunk.reverse() for hunk in change.hunks)
    _make(replace(change, old=change.new, new=change.old, hunks=hunks, copied=False), tree)


def apply_patch(patch: Patch, tree: Tree) -> None:
    """Edits the tree, or raises MisfitError and leaves it alone."""
    trial = tree.fork()
    for change in patch.changes:
        _make(change, trial)
    if tree.compiles_each:
        for path in patch.paths:
            if problem := _new_syntax_problem(path, tree, trial):
                raise MisfitError(f"{path} would no longer compile: {problem}")
    tree.edits = trial.edits


def revert_patch(patch: Patch, tree: Tree) -> None:
    """Edits the tree, or raises MisfitError and leaves it alone."""
    trial = tree.fork()
    for change in reversed(patch.changes):
        _undo(change, trial)
    tree.edits = trial.edits


def is_upstream(patch: Patch, tree: Tree) -> bool:
    """Whether the tree has the patch's result, up to comments and formatting."""
    trial = tree.fork()
    for change in reversed(patch.changes):
        with suppress(MisfitError):
            _undo(change, trial)
            continue
        is_python = change.new is not None and change.new.endswith(".py")
        lacks_context = change.old is not None and not all(hunk.old for hunk in change.hunks)
        if not is_python or lacks_context:
            return False
        if not contains_results(change.hunks, trial.read(change.paths[-1]) or ""):
            return False
        moves = change.old != change.new and not change.copied
        if moves and change.old and trial.read(change.old) is not None:
            return False
    return True


def try_patch(patch: Patch, tree: Tree) -> tuple[str, str]:
    """Applies the patch if it is needed and fits. Gives ok, upstream, missing or conflict, and why."""
    try:
        if is_upstream(patch, tree):
            return "upstream", "the change is already there"
        apply_patch(patch, tree)
    except MisfitError as error:
        if advice := patch.other_reading:
            return error.status, f"{error}.{advice.removesuffix('.')}"
        return error.status, str(error)
    return "ok", ""
