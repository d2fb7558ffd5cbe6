"""Keep the text of a package from an archive, in a folder that is whole or absent."""

import hashlib
import json
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from vllm_kiln._util.cache import Cache
from vllm_kiln._util.files import source_files
from vllm_kiln.downloads.store import LockedFile, Store
from vllm_kiln.errors import UnavailableError

OTHER_FILES = "other-files.json"
"""Beside the package: the hash of each file that the release has outside it."""
COMPILED = re.compile(r".*\.(so(\.\d+)*|a|o|pyc|pyd|dll|dylib)")
_HEADER = re.compile(r".*/include/.*\.(h|hpp|cuh)")  # torch has ten thousand.
_IMPORT_NAME = re.compile(r"(?:.*site-packages/|[^/]+\.data/p\w+lib/)?(\w+)/")
_Member = tuple[str, Callable[[], bytes]]


def _members(archive: Path, cache: Cache) -> Iterator[_Member]:
    if archive.suffix in (".whl", ".zip"):
        with zipfile.ZipFile(archive) as zipped:
            names = (name for name in zipped.namelist() if not name.endswith("/"))
            yield from ((name, partial(zipped.read, name)) for name in names)
    elif archive.suffix == ".conda":
        from rattler.package_streaming import extract

        with cache.scratch() as folder:
            extract(archive, folder)
            yield from ((name, path.read_bytes) for name, path in source_files(folder).items())
    else:
        with tarfile.open(archive, bufsize=1 << 20) as tar:
            yield from (
                (it.name, stream.read) for it in tar if it.isfile() and (stream := tar.extractfile(it))
            )


def folder_names(locked: LockedFile, store: Store) -> set[str]:
    """Every folder's name that may become an import name when this wheel, source or conda package is installed."""
    file, archive = locked.file, store.named_path(locked.sha256, locked.file)
    if "/" in file:
        from rattler import PathsJson

        entries = PathsJson.from_package_archive(archive).paths
        paths = [path for entry in entries if "site-packages/" in (path := str(entry.relative_path))]
    else:
        paths = [name for name, _ in _members(archive, store.site.cache)]
    if file.endswith((".tar.gz", ".zip")):  # Only its build knows which of them it installs.
        return {folder for path in paths for folder in path.split("/")[:-1]}
    return {found[1] for path in paths if (found := _IMPORT_NAME.match(path))}


def unpack(archive: Path, packages: set[str], folder: Path, cache: Cache) -> None:
    """Write each package's folder from a wheel, source release, conda package or plain tar file."""
    is_source = archive.name.endswith((".tar.gz", ".zip"))
    prefix = re.compile(r"[^/]+/(src/)?" if is_source else r"(lib/python[^/]+/)?site-packages/|")
    others = {}
    try:
        for name, read in _members(archive, cache):
            path = name[found.end() :] if (found := prefix.match(name)) else name
            parts = path.split("/")
            if {"", ".."} & set(parts) or COMPILED.fullmatch(path):
                continue
            if parts[0] in packages and len(parts) > 1 and (is_source or not _HEADER.fullmatch(path)):
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_bytes(read())
            elif is_source:
                others[path] = hashlib.sha256(read()).hexdigest()
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UnavailableError(f"{archive.name} is damaged: {error}", "Use another mirror.") from None
    (folder / OTHER_FILES).write_text(json.dumps(others), encoding="utf-8")
