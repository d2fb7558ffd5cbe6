"""What a shared library asks of the loader. Nothing is run, and only a few pages of each file are read."""

from __future__ import annotations

import mmap
import os
import re
import struct
from typing import NamedTuple

# 64 bits and little-endian, as on amd64 and arm64.
_MAGIC = b"\x7fELF\x02\x01"
_PT_LOAD = 1
_PT_DYNAMIC = 2
_DT_NULL = 0
_DT_NEEDED = 1
_DT_STRTAB = 5
_DT_RPATH = 15
_DT_RUNPATH = 29


class Elf(NamedTuple):
    machine: int
    needed: list[str]
    rpath: list[str]
    runpath: list[str]


def read_elf(path: str) -> Elf | None:
    """None for what the loader could not use: an absent file, a linker script, a truncated library."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _parse(data, os.path.dirname(path)) if data[: len(_MAGIC)] == _MAGIC else None
    except (OSError, ValueError, OverflowError, struct.error):
        return None


def _parse(data: mmap.mmap, origin: str) -> Elf:
    machine, table, entry_size, count = struct.unpack_from("<18xH12xQ14xHH", data)
    segments = [struct.unpack_from("<I4xQQ8xQ", data, table + n * entry_size) for n in range(count)]
    tags: dict[int, list[int]] = {}
    for kind, offset, _, size in segments:
        if kind != _PT_DYNAMIC:
            continue
        for position in range(offset, offset + size, 16):
            tag, value = struct.unpack_from("<qQ", data, position)
            if tag == _DT_NULL:
                break
            tags.setdefault(tag, []).append(value)
    string_tables = []
    for wanted in tags.get(_DT_STRTAB, ()):
        for kind, offset, address, size in segments:
            if kind == _PT_LOAD and address <= wanted < address + size:
                string_tables.append(wanted - address + offset)

    def strings(tag: int) -> list[str]:
        starts = [start + value for start in string_tables[:1] for value in tags.get(tag, ())]
        return [os.fsdecode(data[start : data.find(b"\0", start)]) for start in starts]

    def folders(tag: int) -> list[str]:
        entries = filter(None, ":".join(strings(tag)).split(":"))
        return [re.sub(r"\$ORIGIN|\$\{ORIGIN\}", lambda _: origin, entry) for entry in entries]

    runpath = folders(_DT_RUNPATH)
    return Elf(machine, strings(_DT_NEEDED), [] if runpath else folders(_DT_RPATH), runpath)
