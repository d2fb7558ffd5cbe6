"""The difference between a vLLM tree and a release."""

from __future__ import annotations

import difflib
import io
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.files import file_sha256, source_files
from vllm_kiln.patching.unpacking import COMPILED, OTHER_FILES

_BUILD_PRODUCT = re.compile(
    r"vllm/(_version\.py|commit_id\.py|vllm-rs|grpc/\w+_pb2(_grpc)?\.pyi?)"
    r"|PKG-INFO|setup\.cfg|(build|dist|\.deps|[^/]+\.egg-info)/.*|(.*/)?__pycache__/.*"
)


@dataclass(frozen=True)
class Change:
    path: str
    old: bytes | None
    new: bytes | None
    is_executable: bool = False

    @property
    def is_binary(self) -> bool:
        return b"\0" in (self.old or b"") + (self.new or b"")


def _sources(paths: set[str]) -> list[str]:
    return sorted(
        path for path in paths if not _BUILD_PRODUCT.fullmatch(path) and not COMPILED.fullmatch(path)
    )


def _content(file: Path) -> bytes | None:
    return file.read_bytes() if file.is_file() else None


def package_changes(package: Path, tree: Path, files: Mapping[str, Path]) -> list[Change]:
    """`package` is the release's `vllm/`. A file of the release is compared even if git ignores it."""
    released = {f"vllm/{path}" for path in source_files(package)}
    changes = []
    for path in _sources(released | {path for path in files if path.startswith("vllm/")}):
        old, new = _content(package.parent / path), _content(tree / path)
        if old != new:
            changes.append(Change(path, old, new, os.access(tree / path, os.X_OK)))
    return changes


def other_changes(package: Path, tree: Path, files: Mapping[str, Path]) -> list[str]:
    """The paths outside `vllm/` that were changed, added or deleted."""
    released = json.loads((package.parent / OTHER_FILES).read_bytes())
    return [
        path
        for path in _sources({*released, *(path for path in files if not path.startswith("vllm/"))})
        if released.get(path) != (file_sha256(tree / path) if (tree / path).is_file() else None)
    ]


def _diff_lines(change: Change) -> Iterator[bytes]:
    path = os.fsencode(change.path)
    yield b"diff --git a/%s b/%s\n" % (path, path)
    if change.old is None:
        yield b"new file mode 100755\n" if change.is_executable else b"new file mode 100644\n"
    if change.new is None:
        yield b"deleted file mode 100644\n"
    # git and patch need a tab to find the end of a name with a space in it.
    name = path + b"\t" * (b" " in path)
    old_name = b"/dev/null" if change.old is None else b"a/" + name
    new_name = b"/dev/null" if change.new is None else b"b/" + name
    old, new = (io.BytesIO(side or b"").readlines() for side in (change.old, change.new))
    for line in difflib.diff_bytes(difflib.unified_diff, old, new, old_name, new_name):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def unified_diff(changes: list[Change]) -> bytes:
    return b"".join(line for change in changes for line in _diff_lines(change))
