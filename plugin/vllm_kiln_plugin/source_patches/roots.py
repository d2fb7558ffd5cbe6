"""Makes a diff's paths start with the package's folder, wherever the diff was made."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath

from .diffs import FileChange

NEVER_INSTALLED = {"benchmark", "benchmarks", "doc", "docs", "examples", "test", "tests"}
NATIVE_FOLDERS = {"cmake", "csrc", "rust"}
_FOR_DEVELOPERS = NEVER_INSTALLED | {"ci", "docker", "scripts", "tools"}
_NOT_PACKAGES = _FOR_DEVELOPERS | NATIVE_FOLDERS | {"requirements"}
_DEVELOPERS_REQUIREMENTS = re.compile(r"requirements[/-](test|docs|lint|dev)\b")
_CODE_OR_PACKAGING = (".py", ".pth", ".toml", ".cfg", ".in", ".txt")
_INSTALLED = re.compile(r"(^|.*/)(site|dist)-packages/+")
_Renaming = Callable[[str], str]


def paths_of(changes: Sequence[FileChange]) -> list[str]:
    return [path for change in changes for path in change.paths]


def is_installed_path(name: str) -> bool:
    return _INSTALLED.match(name) is not None


def may_reach_an_image(path: str) -> bool:
    """Whether an installation from the changed tree could differ by this file, which is outside the package."""
    top, slash, _ = path.partition("/")
    if top in _FOR_DEVELOPERS or top.startswith(".") or _DEVELOPERS_REQUIREMENTS.match(path):
        return False
    if slash:
        return not path.endswith((".md", ".rst"))
    return path.endswith(_CODE_OR_PACKAGING)


def plain(name: str) -> str:
    """Without `./`, git's usual prefixes, doubled slashes and all that leads to site-packages."""
    lead = _INSTALLED.match(name) or re.match(r"(\./+)*([ab]/+)?(\./+)*", name)
    return re.sub(r"/+(\./+)*", "/", name[lead.end() :] if lead else name)


def _renamed(change: FileChange, old: _Renaming, new: _Renaming) -> FileChange:
    if change.old:
        change = replace(change, old=old(change.old))
    if change.new:
        change = replace(change, new=new(change.new))
    return change


def _split(old: str, new: str) -> tuple[str, str, str]:
    """The folder of each copy, and the path that both share. That is empty if the files' names differ."""
    old = plain(old)
    new = plain(new)
    shared_parts: list[str] = []
    for old_part, new_part in zip(reversed(old.split("/")), reversed(new.split("/")), strict=False):
        if old_part != new_part:
            break
        shared_parts.insert(0, old_part)
    shared = "/".join(shared_parts)
    return old.removesuffix(shared), new.removesuffix(shared), shared


def _real_side(names: tuple[str, str], package: str) -> str:
    """Of two names for one file, the start that leads to the package and not to a scratch copy."""
    old, new, shared = _split(*names)
    old_names_package = package in old.split("/")[:-1]
    new_names_package = package in new.split("/")[:-1]
    old_rank = (is_installed_path(names[0]), old_names_package)
    new_rank = (is_installed_path(names[1]), new_names_package)
    if old_rank != new_rank:
        return old if old_rank > new_rank else new
    # A copy is named after its original: x.py.orig, x_new.py, torch.orig/.
    shorter, longer = sorted((old, new), key=len)
    stem = os.path.splitext(shorter.rstrip("/"))[0]
    is_original = longer.startswith(stem) and (not shared or PurePosixPath(shorter).name.isidentifier())
    if is_original and not shared.startswith(shorter):
        return shorter
    return new if not shared or new_names_package else ""


def with_one_name(changes: Sequence[FileChange], package: str) -> list[FileChange]:
    """Merges the two copies that a diff compares: git's i/ and w/, vllm/ and vllm_edited/, x.py and x.py.orig."""
    # For each side of the diff: how its paths start, and the start that takes the place of each.
    old_starts: dict[str, str] = {}
    new_starts: dict[str, str] = {}
    for change in changes:
        if change.names:
            old_start, new_start, _ = _split(*change.names)
            real_start = _real_side(change.names, package)
            old_starts.setdefault(old_start, real_start)
            new_starts.setdefault(new_start, real_start)

    result = []
    for change in changes:
        if change.names and change.old and change.new:
            _, _, shared = _split(*change.names)
            name = _real_side(change.names, package) + shared
            result.append(replace(change, old=name, new=name))
        else:
            # A file that is made, deleted or moved has one name, and follows the files that have two.
            result.append(
                _renamed(change, partial(_with_real_start, old_starts), partial(_with_real_start, new_starts))
            )
    return result


def _with_real_start(starts: dict[str, str], name: str) -> str:
    """Replace the longest start of the name that is in `starts`."""
    name = plain(name)
    folders = [name[: slash.end()] for slash in re.finditer("/", name)]
    for start in [name, *reversed(folders)]:
        if start and start in starts:
            return starts[start] + name.removeprefix(start)
    return name


def package_folders(paths: Sequence[str]) -> list[str]:
    """The first folders that may be a package's."""
    folders = {path.partition("/")[0] for path in paths if "/" in path}
    return sorted(folder for folder in folders - _NOT_PACKAGES if folder.isidentifier())


def folder_above(paths: Sequence[str], package: str) -> str | None:
    """What comes before the package's folder in the paths, if any of them names it."""
    # vLLM's checkout has the name of the package in it.
    is_checkout = package == "vllm" and any(path.startswith("vllm/vllm/") for path in paths)
    if not is_checkout and any(path.startswith(f"{package}/") for path in paths):
        return ""
    found = []
    for path in paths:
        above, named, _ = path.rpartition(f"/{package}/")
        if named and path.partition("/")[0] not in NEVER_INSTALLED:
            found.append(f"{above}/")
    return max(found, key=len, default=None)


def may_start_inside(paths: Sequence[str], is_named: bool) -> bool:
    """Whether the paths could start inside a package: none is absolute, and none belongs to a checkout."""
    # vLLM has `benchmarks/` both beside and in the package.
    outside = _NOT_PACKAGES - {"benchmarks"} if is_named else _NOT_PACKAGES
    for path in paths:
        first, slash, _ = path.partition("/")
        if slash:
            if not first.isidentifier() or first in outside:
                return False
        elif not first.endswith(".py") or first == "setup.py":
            return False
    return True


def from_package(changes: Sequence[FileChange], package: str, may_be_inside: bool) -> list[FileChange]:
    above = folder_above(paths_of(changes), package)

    def rename(path: str) -> str:
        if above is None and may_be_inside:
            return f"{package}/{path}"
        return path.removeprefix(above or "")

    return [_renamed(change, rename, rename) for change in changes]
