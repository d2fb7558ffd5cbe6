"""The image's record of its source patches, and whether the files still contain them."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from .errors import MisfitError, PatchError
from .patch_files import Patch, parse_patch
from .plans import read_document
from .trees import Tree, is_upstream, revert_patch

RECORD_NAME = "source-patches.json"


@dataclass(frozen=True)
class PatchResult:
    id: str
    status: str  # applied, upstream, out-of-range or failed
    detail: str


@dataclass(frozen=True)
class Entry:
    id: str
    target: str
    versions: str
    reason: str
    remove_when: str
    upstream: str
    sha256: str
    status: str
    detail: str
    folder: str
    version: str
    files: dict[str, str | None]  # Each file's sha256 just after this patch; None if it was deleted.
    text: str  # The patch itself, so that the image can be checked without its build context.

    def patch(self) -> Patch:
        return parse_patch(self.text, self.id, self.target)


def read_record(home: Path) -> list[Entry]:
    """The entries, in the order in which they were applied."""
    path = home / RECORD_NAME
    if not path.exists():
        return []
    try:
        return [Entry(**entry) for entry in read_document(path)["patches"]]
    except (KeyError, TypeError):
        raise PatchError(f"{path} is damaged. Build the image again.") from None


def render_record(entries: list[Entry]) -> bytes:
    record = {"format": 1, "patches": [asdict(entry) for entry in entries]}
    return (json.dumps(record, indent=2) + "\n").encode()


def _unwind(entry: Entry, tree: Tree) -> None:
    if entry.status == "upstream" and not is_upstream(entry.patch(), tree):
        raise MisfitError(f"{entry.target} had the change when it was built, and has lost it")
    if entry.status != "applied":
        return
    if all(tree.sha256(path) == digest for path, digest in entry.files.items()):
        with suppress(MisfitError):
            revert_patch(entry.patch(), tree)
    else:
        revert_patch(entry.patch(), tree)


def verify(home: Path) -> list[PatchResult]:
    """Undoes the patches in memory, last first, because a later one may rewrite an earlier one's lines."""
    trees: dict[str, Tree] = {}
    results = []
    for entry in reversed(read_record(home)):
        try:
            tree = trees.setdefault(entry.folder, Tree(Path(entry.folder)))
            _unwind(entry, tree)
            results.append(PatchResult(entry.id, entry.status, entry.detail))
        except (MisfitError, OSError) as error:
            results.append(PatchResult(entry.id, "failed", f"{error}. Was {entry.target} installed again?"))
    return results[::-1]


def patched_files(home: Path) -> set[str]:
    """The absolute path of each file that a patch changed, made or deleted."""
    return {str(Tree(Path(entry.folder)).file(path)) for entry in read_record(home) for path in entry.files}
