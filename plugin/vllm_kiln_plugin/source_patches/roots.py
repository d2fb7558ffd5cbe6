"""Makes a diff's paths start with the package's folder, wherever the diff was made."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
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
    return replace(change, old=change.old and old(change.old), new=change.new and new(change.new))


def _split(old: str, new: str) -> tuple[str, str, str]:
    """The folder of each copy, and the path that both share. That is empty if the files' names differ."""
    pairs = zip(*(reversed(plain(name).split("/")) for name in (old, new)), strict=False)
    shared = "/".join(reversed([part for part, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]))
    return plain(old).removesuffix(shared), plain(new).removesuffix(shared), shared


def _real_side(names: tuple[str, str], package: str) -> str:
    """Of two names for one file, the start that leads to the package and not to a scratch copy."""
    old, new, shared = _split(*names)
    ranks = [
        (is_installed_path(name), package in start.split("/")[:-1])
        for name, start in zip(names, (old, new), strict=True)
    ]
    if ranks[0] != ranks[1]:
        return old if ranks[0] > ranks[1] else new
    # A copy is named after its original: x.py.orig, x_new.py, torch.orig/.
    shorter, longer = sorted((old, new), key=len)
    stem = os.path.splitext(shorter.rstrip("/"))[0]
    is_original = longer.startswith(stem) and (not shared or PurePosixPath(shorter).name.isidentifier())
    if is_original and not shared.startswith(shorter):
        return shorter
    return new if not shared or ranks[1][1] else ""


def with_one_name(changes: Sequence[FileChange], package: str) -> list[FileChange]:
    """Merges the two copies that a diff compares: git's i/ and w/, vllm/ and vllm_edited/, x.py and x.py.orig."""
    starts: tuple[dict[str, str], dict[str, str]] = ({}, {})
    for names in filter(None, (change.names for change in changes)):
        for side, start in zip(starts, _split(*names), strict=False):
            side.setdefault(start, _real_side(names, package))

    def merged(name: str, side: dict[str, str]) -> str:
        """A file that is made, deleted or moved has one name, and follows the files that have two."""
        name = plain(name)
        folders = [name, *(name[: slash.end()] for slash in reversed(list(re.finditer("/", name))))]
        start = next((folder for folder in folders if folder in side), "")
        return (side[start] if start else "") + name.removeprefix(start)

    result = []
    for change in changes:
        if change.names and change.old and change.new:
            name = _real_side(change.names, package) + _split(*change.names)[2]
            result.append(replace(change, old=name, new=name))
        else:
            result.append(_renamed(change, lambda n: merged(n, starts[0]), lambda n: merged(n, starts[1])))
    return result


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
    found = (
        path.rpartition(f"/{package}/") for path in paths if path.partition("/")[0] not in NEVER_INSTALLED
    )
    return max((f"{above}/" for above, named, _ in found if named), key=len, default=None)


def may_start_inside(paths: Sequence[str], is_named: bool) -> bool:
    """Not if any is absolute, or belongs to a checkout. vLLM has `benchmarks/` both beside and in the package."""
    outside = _NOT_PACKAGES - {"benchmarks"} if is_named else _NOT_PACKAGES
    return all(
        first.isidentifier() and first not in outside
        if slash
        else first.endswith(".py") and first != "setup.py"
        for first, slash, _ in (path.partition("/") for path in paths)
    )


def from_package(changes: Sequence[FileChange], package: str, may_be_inside: bool) -> list[FileChange]:
    above = folder_above(paths_of(changes), package)

    def rename(path: str) -> str:
        return f"{package}/{path}" if above is None and may_be_inside else path.removeprefix(above or "")

    return [_renamed(change, rename, rename) for change in changes]
