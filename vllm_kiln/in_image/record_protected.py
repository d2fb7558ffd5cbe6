"""Record the files of protected packages before anything is installed, for the audit to compare."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from importlib import metadata
from pathlib import Path

from probe_base import normalised

from vllm_kiln_plugin.audit.contents import recorded_files


def record_protected(patterns: Sequence[str], record: Path) -> None:
    packages = {}
    for distribution in metadata.distributions():
        name = normalised(distribution.metadata["Name"] or "")
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            files = {path: file_sha256(path) for path in _files(distribution) if os.path.isfile(path)}
            packages[name] = {"version": distribution.version, "files": files}
    record.write_text(json.dumps({"format": 1, "packages": packages}, sort_keys=True))


def _files(distribution: metadata.Distribution) -> Iterator[str]:
    real_folder = cache(os.path.realpath)
    for path in {path for path in _named_files(distribution) if not path.endswith(".pyc")}:
        folder, name = os.path.split(path)
        yield os.path.realpath(path) if os.path.islink(path) else os.path.join(real_folder(folder), name)


def _named_files(distribution: metadata.Distribution) -> Iterator[str]:
    """Conda and vendors often ship an incomplete RECORD, so whole top-level packages count too."""
    root = str(distribution.locate_file(""))
    recorded = [file.name for file in recorded_files(distribution)]
    yield from (os.path.join(root, name) for name in recorded or distribution.files or ())
    for package in (distribution.read_text("top_level.txt") or "").split():
        if os.path.exists(os.path.join(root, package, "__init__.py")):
            for folder, _, names in os.walk(os.path.join(root, package)):
                yield from (os.path.join(folder, name) for name in names)


def file_sha256(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
