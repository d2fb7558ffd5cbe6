"""Fetch a vLLM that is named by an address, and read what a vLLM needs without running its `setup.py`."""

import email
import os
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from email.message import Message
from functools import cache, partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.version import InvalidVersion, Version

from vllm_kiln._util.cache import is_intact
from vllm_kiln._util.user_files import LARGEST_FILE, decode_text, read_text
from vllm_kiln.devices.requirements import Requirements, read_requirements
from vllm_kiln.devices.schema import VllmTree
from vllm_kiln.downloads.git import fetch_commit, tree_of
from vllm_kiln.downloads.store import ARCHIVE_ERRORS, Store
from vllm_kiln.errors import UsageError
from vllm_kiln.site.site import Site

# What vLLM needs on any device; the second is its name before 0.8.
_COMMON_REQUIREMENTS = ("requirements/common.txt", "requirements-common.txt")
_REMEDY = "Give a wheel, a .tar.gz source release or the top folder of a tree of vLLM."


def fetch_tree(tree: VllmTree, pin: str, site: Site) -> tuple[Path, str]:
    """Return the local copy and its pin: a file's SHA-256 or a git commit. An empty `pin` takes what is there."""
    title = f"Fetch vLLM from {tree.git or tree.url}"
    if tree.git:
        if not (pin and is_intact(tree_of(pin, site))):
            with site.progress.step(title, "download"):
                pin = fetch_commit(tree.git, pin or tree.ref or "HEAD", "vllm", site)
        return tree_of(pin, site), pin
    store = Store(site)
    if not (pin and store.contains(pin)):
        with site.progress.step(title, "download"):
            pin = store.download(tree.url, pin or None)
    name = unquote(Path(urlsplit(tree.url).path).name) or "vllm.tar.gz"
    return store.named_path(pin, name), pin


def vllm_requirements(source: Path, name: str) -> Requirements:
    if name.endswith(".whl"):
        with explaining_damage(name):
            return Requirements(list(wheel_metadata(source).get_all("Requires-Dist", [])))
    with reading_source(source, name) as text_of:
        return common_requirements(text_of, name)


@contextmanager
def reading_source(source: Path, name: str) -> Iterator[Callable[[str], str | None]]:
    """Yield a function that reads a file of the tree or source archive."""
    with explaining_damage(name):
        if source.is_dir():
            yield partial(_text_in_folder, source)
        else:
            with tarfile.open(source) as release:
                yield cache(partial(text_in_archive, release, name))


@contextmanager
def explaining_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (*ARCHIVE_ERRORS, StopIteration) as error:
        reason = str(error).partition("\n")[0].rstrip(":") or "no metadata"
        raise UsageError(f"{name} cannot be read: {reason}", _REMEDY) from None


def common_requirements(text_of: Callable[[str], str | None], name: str) -> Requirements:
    for file in _COMMON_REQUIREMENTS:
        if text_of(file) is not None:
            return read_requirements(file, text_of, name)
    raise UsageError(f"{name} contains no {_COMMON_REQUIREMENTS[0]}.", _REMEDY)


def check_wheel_version(wheel: Path, name: str, expected: Sequence[str], remedy: str) -> None:
    """Patches and tags go by the expected version. The label after `+` is for the wheel's builder to choose."""
    with explaining_damage(name):
        found = wheel_metadata(wheel).get("Version", "")
    with suppress(InvalidVersion):
        if Version(Version(found).public) in [Version(Version(version).public) for version in expected]:
            return
    raise UsageError(f"{name} is vLLM {found}, and not {expected[0]}.", remedy)


def wheel_metadata(path: Path) -> Message:
    with zipfile.ZipFile(path) as wheel:
        metadata = next(name for name in wheel.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
        return email.message_from_bytes(wheel.read(metadata))


def _text_in_folder(folder: Path, path: str) -> str | None:
    return read_text(folder / path) if os.path.lexists(folder / path) else None


def text_in_archive(release: tarfile.TarFile, name: str, path: str) -> str | None:
    """`path` starts inside the archive's one top folder."""
    for member in release:
        if member.name.partition("/")[2] != path:
            continue
        stream = release.extractfile(member)
        if stream:
            return decode_text(stream.read(LARGEST_FILE + 1), f"{name}/{path}")
    return None
