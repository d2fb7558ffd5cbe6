"""Checks that the image is fit for production: its user, no package caches, compiled bytecode."""

from __future__ import annotations

import glob
import os
import struct
import sys
from collections.abc import Iterator
from importlib.util import MAGIC_NUMBER
from itertools import chain

from .contents import package_folders
from .image import Image, Verdict, judge, listed, noted

_CACHES = (
    *(f"{home}/.cache/{tool}/*" for home in ("root", "home/*") for tool in ("pip", "uv", "rattler")),
    *(f"{home}/.conda/pkgs/*" for home in ("root", "home/*")),
    "opt/conda/pkgs/*",
    "var/cache/apt/*.bin",
    "var/cache/apt/archives/*.deb",
    "var/lib/apt/lists/*_Packages*",
)


def hygiene(image: Image) -> Verdict:
    problems: list[str] = []
    inherited: list[str] = []
    user = image.spec["serve"]["user"]
    if image.uid == 0 and int(user.partition(":")[0]) != 0:
        problems.append(f"it runs as root, but serve.user is {user}")
    caches = _caches(image)
    ours = [
        cache for cache in caches if not image.on_vendor_base or _written_by_the_build(image, caches[cache])
    ]
    for findings, folders in ((problems, ours), (inherited, [c for c in caches if c not in ours])):
        findings += [f"package caches are left in {listed(folders)}"] if folders else []
    for package in ("vllm", "vllm_kiln_plugin"):
        sources = list(_sources(image, package))
        if not sources:
            problems.append(f"the package {package} cannot be found")
        stale = [
            source
            for source in sources
            if source not in image.uncompiled and not _has_bytecode(image, source)
        ]
        if stale and package in image.vendors_own:
            inherited.append(f"{package} has missing or outdated bytecode for {len(stale)} files")
        elif stale:
            problems.append(f"{package} has missing or outdated bytecode for {listed(stale)}")
    unseen = "" if os.access(image.root / "root", os.X_OK) else " (/root is closed to this user)"
    tidy = (
        "the build left nothing untidy" if inherited else "bytecode is compiled, no package cache was found"
    )
    return judge(problems, f"UID {image.uid}, {tidy}{unseen}", noted(inherited))


def _caches(image: Image) -> dict[str, list[str]]:
    """What each cache folder holds."""
    patterns = [f"{glob.escape(str(image.root)).rstrip('/')}/{pattern}" for pattern in _CACHES]
    patterns.append(f"{glob.escape(str(image.prefix))}/pkgs/*")
    caches: dict[str, list[str]] = {}
    for path in sorted(path for pattern in patterns for path in glob.glob(pattern)):
        caches.setdefault(os.path.dirname(path), []).append(path)
    return caches


def _written_by_the_build(image: Image, entries: list[str]) -> bool:
    """The base's own files are older than the record made when it was taken over."""
    adopted = (image.home / "installed/base.json").stat().st_mtime
    walked = (
        os.path.join(top, name) for entry in entries for top, _, names in os.walk(entry) for name in names
    )
    return any(os.lstat(path).st_mtime > adopted for path in chain(filter(os.path.isfile, entries), walked))


def _sources(image: Image, package: str) -> Iterator[str]:
    for folder in package_folders(package, image.search_path):
        yield from (file for file in image.files_under(folder) if file.endswith(".py"))


def _has_bytecode(image: Image, source: str) -> bool:
    """Whether Python would use the file's bytecode. A patch applied after compiling makes it outdated."""
    folder, _, name = source.rpartition("/")
    compiled = f"{folder}/__pycache__/{name.removesuffix('.py')}.{sys.implementation.cache_tag}.pyc"
    header = image.readings.of(compiled, _bytecode_header, "bytecode header")
    if header is None:
        return False
    magic, is_hash_based, *compiled_from = header
    is_current = compiled_from == image.readings.of(source, _time_and_size, "time and size")
    return magic == MAGIC_NUMBER.hex() and (is_hash_based or is_current)


def _bytecode_header(path: str) -> list[str | int] | None:
    try:
        with open(path, "rb", buffering=0) as file:
            magic, flags, modified, size = struct.unpack("<4sIII", file.read(16))
    except (OSError, struct.error):
        return None
    return [magic.hex(), bool(flags), modified, size]


def _time_and_size(path: str) -> list[int]:
    status = os.stat(path)
    return [int(status.st_mtime) & 0xFFFFFFFF, status.st_size]
