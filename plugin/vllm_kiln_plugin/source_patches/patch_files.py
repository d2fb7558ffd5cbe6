"""A patch file: its header, and the part of its diff that belongs to the target package."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion

from . import roots
from .diffs import FileChange, parse_diff, write_diff
from .errors import PatchError
from .hunks import encode
from .ranges import is_in_range

_KEYS = ("format", "id", "target", "versions", "reason", "remove-when", "upstream", "drop")
# Only the tool on the host reads these keys. Commit messages have them too, so alone they make no header.
_FOR_THE_TOOL = ("fixes", "cve")
_NATIVE_FILE = re.compile(r"(\.(c|cc|cpp|cu|cuh|cxx|h|hip|hpp|pyx|rs|cmake)|CMakeLists\.txt)$")


@dataclass(frozen=True)
class Patch:
    id: str
    target: str
    versions: str
    reason: str
    remove_when: str
    upstream: str
    text: str
    changes: tuple[FileChange, ...]  # Their paths start with the target's name.
    modes: tuple[tuple[str, int], ...]  # The files that the diff gives a mode.
    notices: tuple[str, ...]
    outside: tuple[str, ...]  # The changed files outside the target, which are left out.
    lost: tuple[str, ...]  # Changed files outside the target that matter to an image, and that `Drop` lacks.
    is_guess: bool  # Its paths name no package for certain, so only the installed ones can tell.
    is_plain: bool  # Its paths are as git writes them at the top of a checkout, and it has no `Drop` line.

    @property
    def sha256(self) -> str:
        return hashlib.sha256(encode(self.text)).hexdigest()

    @property
    def paths(self) -> list[str]:
        return sorted({path for change in self.changes for path in change.paths})

    @property
    def plain_text(self) -> str:
        """A form that every release of the plugin reads. A hotfix is audited by its release's own."""
        return self.text if self.is_plain else f"Target: {self.target}\n\n{write_diff(self.changes)}"

    @property
    def other_reading(self) -> str:
        """Advice for a patch whose package or files are not there."""
        if not self.is_guess:
            return ""
        return (
            f" Its paths were read as {self.paths[0]}. If they start inside a package, "
            "name it in a first line such as `Target: vllm`."
        )

    def header(self) -> dict[str, str]:
        keys = ("id", "target", "versions", "reason", "remove_when", "upstream")
        return {key: getattr(self, key) for key in keys}

    def covers(self, version: str) -> bool:
        if not self.versions:
            return True
        try:
            return is_in_range(version, self.versions)
        except InvalidVersion:
            raise PatchError(
                f"Patch {self.id} is for {self.target} {self.versions}, but that package's version is "
                f"{version or 'unknown'}. Install it with a valid version, or remove the Versions line."
            ) from None


def _read_header(text: str) -> dict[str, str]:
    preamble = re.split(r"^(?:diff |--- |From |commit |Index: )", text, maxsplit=1, flags=re.MULTILINE)[0]
    block = re.sub(r"^#.*\n", "", preamble, flags=re.MULTILINE).strip().partition("\n\n")[0]
    fields = [line.partition(":") for line in re.sub(r"\n[ \t]+", " ", block).split("\n")]
    if not any(colon and key.lower() in _KEYS for key, colon, _ in fields):
        return {}
    header: dict[str, str] = {}
    for key, colon, value in fields:
        if colon and key.lower() in _FOR_THE_TOOL:
            continue
        if not colon or key.lower() not in _KEYS:
            known = ", ".join(name.title() for name in (*_KEYS, _FOR_THE_TOOL[0]))
            raise PatchError(f"{key!r} is not a header key. Use {known}, and indent a value's further lines.")
        if key.lower() in header:
            raise PatchError(f"the header gives {key} twice. Remove one.")
        header[key.lower()] = value.strip()
    return header


def _check_header(header: dict[str, str], patch_id: str) -> None:
    if header.get("format", "1") != "1":
        raise PatchError(f"it has Format {header['format']}, and only 1 is known. Upgrade vllm-kiln.")
    if header.get("id", patch_id) != patch_id:
        raise PatchError(f"its Id is {header['id']!r}, but its name says {patch_id!r}. Make them agree.")
    if not header.get("target", "vllm").isidentifier():
        raise PatchError(f"Target {header['target']!r} is not an import name such as vllm or vllm_ascend.")
    try:
        SpecifierSet(header.get("versions", ""))
    except InvalidSpecifier:
        raise PatchError(f"Versions {header['versions']!r} is not a range such as >=0.32,<0.33.") from None


def _check_path(path: str) -> None:
    if {"", ".", ".."} & set(path.split("/")) or re.search(r"[\\\x00-\x1f]", path):
        raise PatchError(
            f"the path {path!r} reaches outside the package, or is not plain. Use paths such as vllm/envs.py."
        )


def _refuse_native(path: str) -> None:
    top = PurePosixPath(path).parts[0]
    if top in roots.NATIVE_FOLDERS or (top not in roots.NEVER_INSTALLED and _NATIVE_FILE.search(path)):
        raise PatchError(
            f"{path} needs compiling, which a patch to an installed package cannot do. "
            "Build from a source tree that has the change."
        )


def _select(changes: list[FileChange], target: str) -> tuple[list[FileChange], list[str]]:
    """The changes inside the package, and the paths outside it."""
    inside = []
    outside = []
    for change in changes:
        are_inside = [path.startswith(f"{target}/") for path in change.paths]
        if _is_bytecode(change):
            continue
        if not any(are_inside):
            outside += change.paths
        elif not all(are_inside):
            raise PatchError(
                f"it moves {change.old} to {change.new}, in or out of the package."
                " Use `git diff --no-renames`."
            )
        elif change.unsupported:
            raise PatchError(
                f"{change.paths[0]} is {change.unsupported}, which cannot be patched. Remove it."
            )
        else:
            inside.append(change)
    return inside, list(dict.fromkeys(outside))


def _is_bytecode(change: FileChange) -> bool:
    return bool(change.unsupported) and "/__pycache__/" in change.paths[0]


def _changes_text(change: FileChange) -> bool:
    return change.old != change.new or any(hunk.old != hunk.new for hunk in change.hunks)


def _modes(changes: list[FileChange]) -> tuple[tuple[str, int], ...]:
    """git knows only two: executable and not."""
    return tuple(
        (change.new, 0o755 if change.mode.endswith("755") else 0o644)
        for change in changes
        if change.new and change.mode
    )


def _lost(outside: list[str], header: dict[str, str]) -> tuple[str, ...]:
    patterns = [pattern.strip() for pattern in header.get("drop", "").split(",")]
    return tuple(
        path
        for path in outside
        if roots.may_reach_an_image(path)
        if not any(path == pattern or fnmatchcase(path, pattern) for pattern in patterns)
    )


def _refuse_lost(patch: Patch) -> None:
    if patch.lost:
        paths = ", ".join(patch.lost)
        raise PatchError(
            f"it also changes {paths}, outside the package {patch.target}, so the image would lack that part. "
            "Put new requirements in python.packages, and another package's changes in a patch of their own. "
            f"Then put this line at the top of the file: Drop: {paths}"
        )


def _read_paths(written: list[FileChange], named: str) -> tuple[str, list[FileChange], bool]:
    """The target, the changes with paths that start with it, and whether that target is a guess."""
    changes = roots.with_one_name(written, named or "vllm")
    paths = roots.paths_of(changes)
    is_installed = any(map(roots.is_installed_path, roots.paths_of(written)))
    may_be_inside = not is_installed and roots.may_start_inside(paths, bool(named))
    folders = [named] if named else roots.package_folders(paths)
    if named or is_installed or "vllm" in folders:
        is_guess = False
    elif roots.folder_above(paths, "vllm") is None:
        is_guess = may_be_inside
    else:
        is_guess = bool(folders)
    if len(folders) > 1 and not is_guess:
        raise PatchError(f"it changes {' and '.join(folders)}. Split it, or name one in a `Target:` line.")
    target = folders[0] if len(folders) == 1 else "vllm"
    return target, roots.from_package(changes, target, may_be_inside), is_guess


def _is_as_git_writes(written: list[FileChange], changes: list[FileChange]) -> bool:
    """Whether reading the paths took no more than removing git's `a/` and `b/`, and every file is text."""
    for before, after in zip(written, changes, strict=True):
        old = before.old.removeprefix("a/") if before.old else before.old
        new = before.new.removeprefix("b/") if before.new else before.new
        if old != after.old or new != after.new or after.unsupported:
            return False
    return True


def parse_patch(text: str, patch_id: str, target: str = "") -> Patch:
    """`target` stands for a `Target:` line."""
    header = _read_header(text)
    _check_header(header, patch_id)
    written = parse_diff(text)
    target, changes, is_guess = _read_paths(written, target or header.get("target", ""))
    for path in roots.paths_of(changes):
        _check_path(path)
    inside, outside = _select(changes, target)
    for path in outside:
        _refuse_native(path)
    kept = [change for change in inside if _changes_text(change)]
    if not kept:
        raise PatchError(
            f"it changes nothing in {target}. It needs a changed line, in a path such as {target}/envs.py. "
            "If its paths start inside a package, name that in a `Target:` line."
        )
    notices = [f"Dropped {path}, which is outside the package." for path in outside]
    if any(map(_is_bytecode, changes)):
        notices.append("Dropped the bytecode in __pycache__, which the build writes anew.")
    return Patch(
        id=patch_id,
        target=target,
        versions=header.get("versions", ""),
        reason=header.get("reason", ""),
        remove_when=header.get("remove-when", ""),
        upstream=header.get("upstream", ""),
        text=text,
        changes=tuple(kept),
        modes=_modes(inside),
        notices=tuple(notices),
        outside=tuple(outside),
        lost=_lost(outside, header),
        is_guess=is_guess,
        is_plain=_is_as_git_writes(written, changes) and "drop" not in header,
    )


def settled(patch: Patch, vllm: Path | None, is_installed: Callable[[str], bool]) -> Patch:
    """Reads `v1/core.py` as vLLM's own, if vLLM has a `v1` and no package has that name."""
    if not patch.is_guess or vllm is None:
        return patch
    try:
        patch = _as_meant(patch, vllm, is_installed)
        _refuse_lost(patch)
    except PatchError as error:
        raise PatchError(f"Patch {patch.id}: {error}") from None
    return patch


def _as_meant(patch: Patch, vllm: Path, is_installed: Callable[[str], bool]) -> Patch:
    if patch.target != "vllm" and is_installed(patch.target):
        return patch
    _, changes, _ = _read_paths(parse_diff(patch.text), "vllm")
    starts = {path.split("/")[1] for path in roots.paths_of(changes) if path.startswith("vllm/")}
    if any(os.path.exists(vllm / start) for start in starts):
        return parse_patch(patch.text, patch.id, "vllm")
    if patch.target == "vllm":
        raise PatchError(
            f"it changes {' and '.join(sorted(starts)[:5])}, which vLLM does not have. "
            "Split it by package, and name each in a `Target:` line."
        )
    return patch


def load_patch(path: Path, target: str = "") -> Patch:
    name = path.stem if path.suffix in (".patch", ".diff") else path.name
    try:
        data = path.read_bytes()
        # A diff carries the bytes of the files that it changes, and those need not be UTF-8.
        text = data.decode(json.detect_encoding(data), "surrogateescape")
        patch = parse_patch(text.replace("\r\n", "\n"), name.partition("@")[0], target)
        if not patch.is_guess:  # Otherwise only `settled` knows what is outside the package.
            _refuse_lost(patch)
        return patch
    except OSError as error:
        raise PatchError(f"{path}: cannot be read ({error.strerror}).") from None
    except UnicodeDecodeError as error:
        raise PatchError(
            f"{path}: byte {error.start} is not {error.encoding.upper()} text. "
            "Write the patch again with `git diff --output=FILE`."
        ) from None
    except PatchError as error:
        raise PatchError(f"{path}: {error}") from None


def load_patches(paths: list[Path], target: str = "") -> list[Patch]:
    """Reports every file's problem together."""
    patches = []
    problems = []
    for path in paths:
        try:
            patches.append(load_patch(path, target))
        except PatchError as error:
            problems.append(str(error))
    if problems:
        raise PatchError("\n".join(problems))
    return patches
