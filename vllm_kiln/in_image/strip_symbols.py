"""Remove debug information and symbol tables from programs and shared libraries.

The base has no binutils, and their `strip` can break a library that patchelf has edited, as it has most in wheels.
Here nothing that the loader maps is moved or changed, and every section keeps its number.

Usage: strip_symbols.py FOLDER...
"""

import os
import shutil
import struct
import sys
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

# 64 bits and little-endian; then the file's type and machine, so that a card's own code is left alone.
_MAGIC = b"\x7fELF\x02\x01"
_LINKED_TYPES, _HOST_MACHINES = (2, 3), (62, 183)
_HEADER, _SEGMENT, _SECTION = map(struct.Struct, ("<16xHH12xQQ8xHHHH", "<8xQ16xQ16x", "<IIQQQQIIQQ"))
_SECTION_TABLE_FIELD = 40
_SYMBOL_TABLE, _NO_BITS, _LOADED = 2, 8, 2


class Section(NamedTuple):
    name: int = 0
    kind: int = 0
    flags: int = 0
    address: int = 0
    offset: int = 0
    size: int = 0
    link: int = 0
    info: int = 0
    alignment: int = 0
    entry_size: int = 0

    @property
    def end(self) -> int:
        return self.offset + (0 if self.kind == _NO_BITS else self.size)


def _read(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def _unwanted(sections: list[Section], names: bytes, names_index: int) -> set[int]:
    tables = {number for number, section in enumerate(sections) if section.kind == _SYMBOL_TABLE}
    their_strings = {sections[number].link for number in tables} - {names_index}
    return {
        number
        for number, section in enumerate(sections)
        if not section.flags & _LOADED
        and (
            number in tables | their_strings
            or section.link in tables
            or names.startswith((b".debug", b".zdebug"), section.name)
        )
    }


def _stripped(file: BinaryIO) -> bytearray | None:
    header = file.read(_HEADER.size)
    if not header.startswith(_MAGIC):
        return None
    kind, machine, segments_at, sections_at, segment_count, _, count, names_index = _HEADER.unpack(header)
    if kind not in _LINKED_TYPES or machine not in _HOST_MACHINES or not count:
        return None
    sections = list(map(Section._make, _SECTION.iter_unpack(_read(file, sections_at, count * _SECTION.size))))
    segments = _SEGMENT.iter_unpack(_read(file, segments_at, segment_count * _SEGMENT.size))
    mapped = max([segments_at + segment_count * _SEGMENT.size, *map(sum, segments)])
    names = _read(file, sections[names_index].offset, sections[names_index].size)
    unwanted = _unwanted(sections, names, names_index)
    accounted_for = max(mapped, sections_at + count * _SECTION.size, *(section.end for section in sections))
    # What follows its sections is a signature or a payload, which may depend on every byte before it.
    if not unwanted or _read(file, accounted_for, 1 << 16).strip(b"\0"):
        return None

    result = bytearray(_read(file, 0, mapped))
    for number, section in enumerate(sections):
        if number in unwanted:
            sections[number] = Section()
            if section.end <= mapped:
                result[section.offset : section.end] = bytes(section.end - section.offset)
        elif section.end > mapped and section.kind != _NO_BITS:
            result += bytes(-len(result) % 16)
            sections[number] = section._replace(offset=len(result))
            result += _read(file, section.offset, section.size)
    result += bytes(-len(result) % 8)
    struct.pack_into("<Q", result, _SECTION_TABLE_FIELD, len(result))
    result += b"".join(_SECTION.pack(*section) for section in sections)
    return result


def strip_file(path: str) -> None:
    if os.path.islink(path):
        return
    with open(path, "rb") as file:
        try:
            content = _stripped(file)
        except (struct.error, IndexError, OverflowError, MemoryError):  # It only looks like a program.
            return
    if content:
        # Replaced, since it may be running, or be a hard link into an installer's cache.
        with open(f"{path}.stripped", "wb") as copy:
            copy.write(content)
        shutil.copymode(path, copy.name)
        os.replace(copy.name, path)


def strip_files(paths: Iterable[str]) -> None:
    for path in paths:
        name = os.path.basename(path)
        if name.endswith(".so") or ".so." in name or os.path.dirname(path).endswith("/bin"):
            strip_file(path)


if __name__ == "__main__":
    walked = (entry for root in sys.argv[1:] for entry in os.walk(os.path.abspath(root)))
    strip_files(os.path.join(folder, name) for folder, _, names in walked for name in names)
