"""Checks that the image is fit for production: its user, no package caches, compiled bytecode."""

from __future__ import annotations

import glob
import os
import struct
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from importlib.util import MAGIC_NUMBER
from pathlib import Path

from .image import Image, Verdict, judge, listed

_CACHES = (
    *(f"{home}/.cache/{tool}/*" for home in ("root", "home/*") for tool in ("pip", "uv", "rattler")),
    *(f"{home}/.conda/pkgs/*" for home in ("root", "home/*")),
    "opt/conda/pkgs/*",
    "var/cache/apt/*.bin",
    "var/cache/apt/archives/*.deb",
    "var/lib/apt/lists/*_Packages*",
)


def hygiene(image: Image) -> Verdict:
    problems = []
    user = image.spec["serve"]["user"]
    if image.uid == 0 and int(user.partition(":")[0]) != 0:
        problems.append(f"it runs as root, but serve.user is {user}")
    if caches := _caches(image):
        problems.append(f"package caches are left in {listed(caches)}")
    for package in ("vllm", "vllm_kiln_plugin"):
        sources = list(_sources(image, package))
        if not sources:
            problems.append(f"the package {package} cannot be found")
        elif stale := [str(source) for source in sources if not _has_bytecode(source)]:
            problems.append(f"{package} has missing or outdated bytecode for {listed(stale)}")
    unseen = "" if os.access(image.root / "root", os.X_OK) else " (/root is closed to this user)"
    return judge(problems, f"UID {image.uid}, bytecode is compiled, no package cache was found{unseen}")


def _caches(image: Image) -> list[str]:
    patterns = [f"{glob.escape(str(image.root)).rstrip('/')}/{pattern}" for pattern in _CACHES]
    patterns.append(f"{glob.escape(str(image.prefix))}/pkgs/*")
    return sorted({os.path.dirname(path) for pattern in patterns for path in glob.glob(pattern)})


def _sources(image: Image, package: str) -> Iterator[Path]:
    spec = PathFinder.find_spec(package, image.search_path)
    for folder in (spec.submodule_search_locations or ()) if spec else ():
        yield from sorted(Path(folder).rglob("*.py"))


def _has_bytecode(source: Path) -> bool:
    """Whether Python would use the file's bytecode. A patch applied after compiling makes it outdated."""
    compiled = source.parent / "__pycache__" / f"{source.stem}.{sys.implementation.cache_tag}.pyc"
    try:
        with compiled.open("rb") as file:
            magic, hash_based, modified, size = struct.unpack("<4sIII", file.read(16))
    except (OSError, struct.error):
        return False
    status = source.stat()
    current = (modified, size) == (int(status.st_mtime) & 0xFFFFFFFF, status.st_size)
    return magic == MAGIC_NUMBER and bool(hash_based or current)
