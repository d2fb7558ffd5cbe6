"""Checks that the image is fit for production: its user, no package caches, compiled bytecode."""

from __future__ import annotations

import os
import struct
import sys
from collections.abc import Iterator, Mapping
from importlib.util import MAGIC_NUMBER

from .. import manifest
from .contents import BASE_CACHES, file_sizes, package_caches, package_folders
from .image import Image, Verdict, judge, listed, noted


def hygiene(image: Image) -> Verdict:
    problems: list[str] = []
    inherited: list[str] = []
    user = image.spec["serve"]["user"]
    if image.uid == 0 and int(user.partition(":")[0]) != 0:
        problems.append(f"it runs as root, but serve.user is {user}")

    caches = package_caches(image.root, image.prefix)
    of_the_base = _caches_of_the_base(image, caches)
    of_the_build = [folder for folder in caches if folder not in of_the_base]
    if of_the_build:
        problems.append(f"package caches are left in {listed(of_the_build)}")
    if of_the_base:
        inherited.append(f"package caches are left in {listed(of_the_base)}")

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

    summary = (
        "the build left nothing untidy" if inherited else "bytecode is compiled, no package cache was found"
    )
    if not os.access(image.root / "root", os.X_OK):
        summary += " (/root is closed to this user)"
    return judge(problems, f"UID {image.uid}, {summary}", noted(inherited))


def _caches_of_the_base(image: Image, caches: Mapping[str, list[str]]) -> list[str]:
    """The cache folders that contain only files which a vendor's base brought."""
    if not (caches and image.on_vendor_base):
        return []
    record = image.home / BASE_CACHES
    if not record.exists():
        # A hotfix of an earlier release's image. That image's own audit has judged its caches.
        return list(caches)
    recorded = manifest.read(record, "files")
    return [folder for folder, entries in caches.items() if file_sizes(entries).items() <= recorded.items()]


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
    return bool(magic == MAGIC_NUMBER.hex() and (is_hash_based or is_current))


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
