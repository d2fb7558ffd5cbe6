"""Read what a wheel or a source release requires, without running any of its code."""

import importlib.metadata
import re
import tarfile
import zipfile
from pathlib import Path

from vllm_kiln.downloads.store import ARCHIVE_ERRORS, LockedFile, Store
from vllm_kiln.errors import UsageError
from vllm_kiln.locking.vllm_source import wheel_metadata

# An older setuptools wrote a source release's requirements only into requires.txt.
_METADATA = re.compile(r"[^/]+/(?:PKG-INFO|(?:[^/]+/)?[^/]+\.egg-info/requires\.txt)")


def requirements_in(file: LockedFile, store: Store) -> list[str]:
    """Each with its marker, those of the extras included. The store must have the file."""
    path = store.path(file.sha256)
    try:
        if file.file.endswith(".whl"):
            return list(wheel_metadata(path).get_all("Requires-Dist", []))
        with store.site.cache.scratch() as folder:
            if file.file.endswith(".zip"):
                _copy_from_zip(path, folder)
            else:
                _copy_from_tar(path, folder)
            return importlib.metadata.Distribution.at(folder).requires or []
    except (*ARCHIVE_ERRORS, StopIteration) as error:
        raise UsageError(f"{file.file} cannot be read: {error}", "Choose another version.") from None


def _copy_from_zip(path: Path, folder: Path) -> None:
    with zipfile.ZipFile(path) as release:
        for name in filter(_METADATA.fullmatch, release.namelist()):
            (folder / Path(name).name).write_bytes(release.read(name))


def _copy_from_tar(path: Path, folder: Path) -> None:
    with tarfile.open(path) as release:
        for member in release:
            stream = release.extractfile(member) if _METADATA.fullmatch(member.name) else None
            if stream:
                (folder / Path(member.name).name).write_bytes(stream.read())
