"""Lay out a lock's files the way the Dockerfile expects them under `/downloads`."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from pathlib import Path

from vllm_kiln.downloads import store
from vllm_kiln.downloads.package_sources import PackageSources
from vllm_kiln.downloads.seals import is_intact, seal
from vllm_kiln.files import replacing
from vllm_kiln.leftovers import scratch_folder
from vllm_kiln.locking.lock_file import LockedFile
from vllm_kiln.paths import cache_folder
from vllm_kiln.progress import Progress
from vllm_kiln.rendering.download_layout import Download


def fetch_downloads(
    layout: Mapping[str, Download], sources: PackageSources, progress: Progress
) -> dict[str, Path | bytes]:
    sources.fetch([entry.locked for entry in layout.values() if entry.locked], progress)
    return {name: _content(entry) for name, entry in layout.items()}


def _content(entry: Download) -> Path | bytes:
    if entry.locked is None:
        return entry.text.encode()
    return _program(entry.locked) if entry.is_program else store.stored_path(entry.locked.sha256)


def _program(package: LockedFile) -> Path:
    """Unpack an installer here, since a bare OS image can open neither wheels nor conda packages."""
    program = cache_folder("programs") / f"{package.name}-{package.sha256[:16]}"
    if not is_intact(program):
        with scratch_folder() as scratch, replacing(program) as partial:
            archive, unpacked = scratch / Path(package.file).name, scratch / "unpacked"
            archive.symlink_to(store.stored_path(package.sha256))
            if archive.suffix == ".whl":
                shutil.unpack_archive(archive, unpacked, "zip")
            else:
                from rattler.package_streaming import extract

                extract(archive, unpacked)
            next(path for path in unpacked.rglob(package.name) if path.is_file()).replace(partial)
            partial.chmod(0o755)
        seal(program)
    return program
