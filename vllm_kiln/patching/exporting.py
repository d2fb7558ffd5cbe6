"""Write a tracked tree's changes as one source patch.

One file, because a tree's edits depend on each other and must apply together, and so that an edit to
another module needs no edit to any device file.
"""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.errors import BuildError, KilnError, UsageError
from vllm_kiln.files import replacing
from vllm_kiln.leftovers import scratch_folder
from vllm_kiln.patching.releases import Release
from vllm_kiln.patching.tree_diff import Change, other_changes, package_changes, unified_diff
from vllm_kiln.plugin_calls import call_plugin
from vllm_kiln.source_trees import list_tree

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


@dataclass(frozen=True)
class Export:
    file: Path
    content: bytes
    """Empty if there is neither a change nor an earlier export's header to keep."""
    changed: list[str]
    not_exportable: list[str]
    is_current: bool

    def write(self) -> None:
        if not self.is_current:
            with replacing(self.file) as partial:
                partial.write_bytes(self.content)


def prepare_export(tree: Path, release: Release, folder: Path) -> Export:
    file = folder / FILE_NAME
    earlier = file.read_bytes() if file.exists() else b""
    if (file.exists() and _MARK not in _header_of(earlier)) or file.is_symlink():
        raise UsageError(f"{file} was not written by `patches export`.", "Move it, or give another --out.")
    files = list_tree(tree).files
    changes = package_changes(release.folder, tree, files)
    header = _pinned(_header_of(earlier) or _HEADER, release.version)
    content = header + unified_diff(changes) if changes or earlier else b""
    if changes:
        _prove(content, changes, release)
    changed, others = [change.path for change in changes], other_changes(release.folder, tree, files)
    # git may have changed the file's line endings, which the applier disregards.
    is_current = content.replace(b"\r\n", b"\n") == earlier.replace(b"\r\n", b"\n")
    return Export(file, content, changed, others, is_current)


def _header_of(patch: bytes) -> bytes:
    return re.split(rb"^diff --git ", patch, maxsplit=1, flags=re.MULTILINE)[0]


def _pinned(header: bytes, version: str) -> bytes:
    """A range that the user wrote stays; a pin follows the tree to its new release."""
    pin = rb"(?im)^(versions:)[ \t]*(==[\w.!]+[ \t]*)?(?=\r?$)(?!\r?\n[ \t])"
    header = re.sub(pin, rb"\1 ==" + version.encode(), header, count=1)
    return header if header.endswith(b"\n") else header + b"\n\n"


def _prove(content: bytes, changes: list[Change], release: Release) -> None:
    """Have the build's own applier turn the release into the tree, in memory."""
    wrong = [change.path for change in changes if change.is_binary]
    if not wrong:
        with scratch_folder() as scratch:
            draft = scratch / FILE_NAME
            draft.write_bytes(content)
            try:
                made = call_plugin("patch_report", ["try", str(draft), str(release.folder), release.version])
            except KilnError as error:
                problem = error.problem.replace(str(draft), FILE_NAME)
                raise type(error)(f"The export would not apply, so nothing was written: {problem}") from None
        wrong = [
            change.path
            for change in changes
            if made["files"].get(change.path, "")
            != (None if change.new is None else hashlib.sha256(change.new).hexdigest())
        ]
    if wrong:
        more = f" and {len(wrong) - 5} more" if len(wrong) > 5 else ""
        raise BuildError(
            f"A diff cannot hold the change to {', '.join(wrong[:5])}{more}, so nothing was written.",
            "It holds no binary files and no changes of line endings. Undo those, or build from the tree.",
        )
