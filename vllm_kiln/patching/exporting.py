"""Write a tracked tree's changes as one source patch.

One file, because a tree's edits depend on each other and must apply together, and so that an edit to
another module needs no edit to any device file.
"""

import difflib
import hashlib
import io
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln._util.cache import Cache
from vllm_kiln._util.files import file_sha256, replacing, source_files
from vllm_kiln._util.plugin import call_plugin
from vllm_kiln._util.source_trees import list_tree
from vllm_kiln.errors import BuildError, KilnError, UsageError, first_few
from vllm_kiln.patching.releases import COMPILED, OTHER_FILES, PackageText

FILE_NAME = "vllm-tree.patch"
_MARK = b"# Written by `vllm-kiln patches export`."
_HEADER = (
    _MARK
    + b""" Edit the header freely; the diff is made again from the tree.
Format: 1
Target: vllm
Versions:
Reason: The changes in the tracked vLLM tree.
Remove-When: The tree no longer differs from a release.

"""
)
_BUILD_PRODUCT = re.compile(
    r"vllm/(_version\.py|commit_id\.py|vllm-rs|grpc/\w+_pb2(_grpc)?\.pyi?)"
    r"|PKG-INFO|setup\.cfg|(build|dist|\.deps|[^/]+\.egg-info)/.*|(.*/)?__pycache__/.*"
)


@dataclass(frozen=True)
class Export:
    file: Path
    content: bytes
    """Empty if there is neither a change nor an earlier export's header to keep."""
    changed: list[str]
    not_exportable: list[str]
    is_current: bool
    version: str
    """Of the release that the tree was compared with."""

    def write(self) -> None:
        if not self.is_current:
            with replacing(self.file) as partial:
                partial.write_bytes(self.content)


@dataclass(frozen=True)
class Change:
    path: str
    old: bytes | None
    new: bytes | None
    is_executable: bool = False

    @property
    def is_binary(self) -> bool:
        return b"\0" in (self.old or b"") + (self.new or b"")

    @property
    def new_sha256(self) -> str | None:
        return None if self.new is None else hashlib.sha256(self.new).hexdigest()


def prepare_export(tree: Path, release: PackageText, folder: Path, cache: Cache) -> Export:
    file = folder / FILE_NAME
    earlier = file.read_bytes() if file.exists() else b""
    if (file.exists() and _MARK not in _header_of(earlier)) or file.is_symlink():
        raise UsageError(f"{file} was not written by `patches export`.", "Move it, or give another --out.")
    files = list_tree(tree).files
    changes = _package_changes(release.folder, tree, files)
    header = _with_version(_header_of(earlier) or _HEADER, release.version)
    diff = b"".join(line for change in changes for line in _diff_lines(change))
    content = header + diff if changes or earlier else b""
    if changes:
        _check_applies(content, changes, release, cache)
    changed = [change.path for change in changes]
    others = _other_changes(release.folder, tree, files)
    # git may have changed the file's line endings, which the applier disregards.
    is_current = content.replace(b"\r\n", b"\n") == earlier.replace(b"\r\n", b"\n")
    return Export(file, content, changed, others, is_current, release.version)


def _header_of(patch: bytes) -> bytes:
    return re.split(rb"^diff --git ", patch, maxsplit=1, flags=re.MULTILINE)[0]


def _with_version(header: bytes, version: str) -> bytes:
    """A range that the user wrote stays; a pin follows the tree to its new release."""
    pin = rb"(?im)^(versions:)[ \t]*(==[\w.!]+[ \t]*)?(?=\r?$)(?!\r?\n[ \t])"
    header = re.sub(pin, rb"\1 ==" + version.encode(), header, count=1)
    return header if header.endswith(b"\n") else header + b"\n\n"


def _check_applies(content: bytes, changes: list[Change], release: PackageText, cache: Cache) -> None:
    """Have the build's own applier turn the release into the tree, in memory."""
    wrong = [change.path for change in changes if change.is_binary]
    if not wrong:
        with cache.scratch() as scratch:
            draft = scratch / FILE_NAME
            draft.write_bytes(content)
            try:
                made = call_plugin("patch_report", ["try", str(draft), str(release.folder), release.version])
            except KilnError as error:
                problem = error.problem.replace(str(draft), FILE_NAME)
                raise type(error)(f"The export would not apply, so nothing was written: {problem}") from None
        wrong = [change.path for change in changes if made["files"].get(change.path, "") != change.new_sha256]
    if wrong:
        raise BuildError(
            f"A diff cannot contain the change to {first_few(wrong, 5)}, so nothing was written.",
            "It contains no binary files and no changes of line endings. Undo those, or build from the tree.",
        )


def _without_build_products(paths: set[str]) -> list[str]:
    return sorted(
        path for path in paths if not _BUILD_PRODUCT.fullmatch(path) and not COMPILED.fullmatch(path)
    )


def _content(file: Path) -> bytes | None:
    return file.read_bytes() if file.is_file() else None


def _package_changes(package: Path, tree: Path, files: Mapping[str, Path]) -> list[Change]:
    """`package` is the release's `vllm/`. A file of the release is compared even if git ignores it."""
    released = {f"vllm/{path}" for path in source_files(package)}
    changes = []
    for path in _without_build_products(released | {path for path in files if path.startswith("vllm/")}):
        old = _content(package.parent / path)
        new = _content(tree / path)
        if old != new:
            changes.append(Change(path, old, new, os.access(tree / path, os.X_OK)))
    return changes


def _other_changes(package: Path, tree: Path, files: Mapping[str, Path]) -> list[str]:
    """The paths outside `vllm/` that were changed, added or deleted."""
    released = json.loads((package.parent / OTHER_FILES).read_bytes())
    in_tree = {path for path in files if not path.startswith("vllm/")}
    changed = []
    for path in _without_build_products(in_tree.union(released)):
        sha256 = file_sha256(tree / path) if (tree / path).is_file() else None
        if released.get(path) != sha256:
            changed.append(path)
    return changed


def _diff_lines(change: Change) -> Iterator[bytes]:
    path = os.fsencode(change.path)
    yield b"diff --git a/%s b/%s\n" % (path, path)
    if change.old is None:
        yield b"new file mode 100755\n" if change.is_executable else b"new file mode 100644\n"
    if change.new is None:
        yield b"deleted file mode 100644\n"
    # git and patch need a tab to find the end of a name with a space in it.
    name = path + b"\t" if b" " in path else path
    old_name = b"/dev/null" if change.old is None else b"a/" + name
    new_name = b"/dev/null" if change.new is None else b"b/" + name
    old = io.BytesIO(change.old or b"").readlines()
    new = io.BytesIO(change.new or b"").readlines()
    for line in difflib.diff_bytes(difflib.unified_diff, old, new, old_name, new_name):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
