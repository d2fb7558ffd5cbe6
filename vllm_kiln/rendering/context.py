"""A build context: names mapped to contents, written as a folder or as a tar stream."""

from __future__ import annotations

import hashlib
import io
import os
import shutil
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from vllm_kiln.files import file_sha256

Content = Path | bytes
# Any constant will do, so long as a wheel can hold it: ZIP starts in 1980.
_FIXED_TIME = 1_000_000_000


def content_sha256(content: Content) -> str:
    return hashlib.sha256(content).hexdigest() if isinstance(content, bytes) else file_sha256(content)


def _mode(content: Content) -> int:
    """Only the executable bit carries over, so that a user's umask does not reach the image."""
    return 0o755 if isinstance(content, Path) and content.stat().st_mode & 0o100 else 0o644


def write_folder(files: Mapping[str, Content], folder: Path) -> None:
    for name, content in files.items():
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            target.write_bytes(content)
        else:
            shutil.copyfile(content, target)
        os.chmod(target, _mode(content))


def write_tar(files: Mapping[str, Content], stream: IO[bytes]) -> None:
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, content in sorted(files.items()):
            entry = tarfile.TarInfo(name)
            entry.mtime = _FIXED_TIME
            entry.mode = _mode(content)
            entry.size = len(content) if isinstance(content, bytes) else content.stat().st_size
            with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as source:
                archive.addfile(entry, source)
