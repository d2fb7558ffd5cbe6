"""Record the files of protected packages before anything is installed, for the audit to compare."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from importlib import metadata
from pathlib import Path


def record_protected(patterns: Sequence[str], record: Path) -> None:
    packages = {}
    for distribution in metadata.distributions():
        name = re.sub(r"[-_.]+", "-", distribution.metadata["Name"] or "").lower()
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            files = {
                str(path): _sha256(path)
                for path in _files(distribution)
                if path.suffix != ".pyc" and path.is_file()
            }
            packages[name] = {"version": distribution.version, "files": files}
    record.write_text(json.dumps({"format": 1, "packages": packages}, sort_keys=True))


def _files(distribution: metadata.Distribution) -> Iterator[Path]:
    """Conda and vendors often ship an incomplete RECORD, so whole top-level packages count too."""
    for file in distribution.files or ():
        yield Path(str(distribution.locate_file(file))).resolve()
    for package in (distribution.read_text("top_level.txt") or "").split():
        folder = Path(str(distribution.locate_file(package)))
        if (folder / "__init__.py").exists():
            yield from (path.resolve() for path in folder.rglob("*"))


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
