"""Finds shared libraries as the dynamic loader would, without loading any."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache

from .elf import read_elf
from .image import Image

_LIBRARY = re.compile(r"\.so(\.\d[\w.]*)?$")
_SYSTEM_FOLDERS = ("lib/*-linux-gnu", "usr/lib/*-linux-gnu", "lib64", "usr/lib64", "lib", "usr/lib")


def libraries_among(paths: Iterable[str]) -> list[str]:
    return [path for path in paths if ".so" in path and _LIBRARY.search(path)]


class Loader:
    def __init__(self, image: Image, shipped: Iterable[str]) -> None:
        """`shipped` are the libraries inside packages. Those load their own, so no path need lead there."""
        self._read = cache(read_elf)
        python = self._read(os.path.realpath(sys.executable))
        if python is None:
            raise ValueError(f"{sys.executable} is not a 64-bit ELF program")
        self._python = python
        self._from_environment = re.findall(r"[^:;]+", image.environment.get("LD_LIBRARY_PATH", ""))
        self._system = [str(folder) for pattern in _SYSTEM_FOLDERS for folder in image.root.glob(pattern)]
        self._by_name: dict[str, list[str]] = {}
        for path in (*_cached_libraries(image), *shipped):
            self._by_name.setdefault(os.path.basename(path), []).append(path)

    def find(self, name: str, folders: Sequence[str] = ()) -> str | None:
        if "/" in name:
            return name if self.is_loadable(name) else None
        searched = (*folders, *self._python.rpath, *self._from_environment, *self._system)
        candidates = [*(os.path.join(folder, name) for folder in searched), *self._by_name.get(name, ())]
        return next(filter(self.is_loadable, candidates), None)

    def missing(self, libraries: Iterable[str]) -> dict[str, str]:
        """What these libraries need, directly or not, and cannot have; each with a file that asks for it."""
        pending: list[tuple[str, list[str]]] = [(path, []) for path in filter(self.is_loadable, libraries)]
        askers: dict[str, str] = {}
        # The loader takes a name that is loaded already, wherever that came from.
        loaded = set(self._python.needed)
        for path, inherited in pending:
            elf = self._read(path)
            assert elf is not None
            rpath = [*elf.rpath, *inherited]
            for name in elf.needed:
                if name in loaded:
                    continue
                found = self.find(name, elf.runpath or rpath)
                if found:
                    loaded.add(name)
                    pending.append((found, rpath))
                else:
                    askers.setdefault(name, path)
        return {name: path for name, path in sorted(askers.items()) if name not in loaded}

    def is_loadable(self, path: str) -> bool:
        """A card's own code comes as ELF files too, but for another machine."""
        elf = self._read(path)
        return elf is not None and elf.machine == self._python.machine


def _cached_libraries(image: Image) -> list[str]:
    with suppress(OSError):
        paths = re.findall(rb"/[ -~]+(?=\0)", (image.root / "etc/ld.so.cache").read_bytes())
        return list(map(os.fsdecode, paths))
    return []
