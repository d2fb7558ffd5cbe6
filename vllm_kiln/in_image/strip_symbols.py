"""Remove debug information and symbol tables from programs and shared libraries.

The base has no binutils, and their `strip` can break a library that patchelf has edited, as it has most in wheels.
Here nothing that the loader maps is moved or changed, and every section keeps its number.

Usage: strip_symbols.py FOLDER...
"""

import os
import shutil
import struct
import sys
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

_MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian.
_LINKED_TYPES = (2, 3)  # ET_EXEC and ET_DYN.
_HOST_MACHINES = (62, 183)  # x86-64 and AArch64. Code for an accelerator is left alone.

_HEADER = struct.Struct("<16xHH12xQQ8xHHHH")
_SEGMENT = struct.Struct("<8xQ16xQ16x")  # Only the offset and the size in the file.
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SECTION_TABLE_FIELD = 40  # Where the header has e_shoff.

_SYMBOL_TABLE = 2  # SHT_SYMTAB
_NO_BITS = 8  # SHT_NOBITS
_LOADED = 2  # SHF_ALLOC


class Header(NamedTuple):
    kind: int
    machine: int
    segments_at: int
    sections_at: int
    segment_count: int
    section_size: int
    section_count: int
    names_index: int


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
        if self.kind == _NO_BITS:
            return self.offset
        return self.offset + self.size


def _read(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def _unwanted_sections(sections: list[Section], names: bytes, names_index: int) -> set[int]:
    """The numbers of the sections that only a debugger needs."""
    symbol_tables = {number for number, section in enumerate(sections) if section.kind == _SYMBOL_TABLE}
    string_tables = {sections[number].link for number in symbol_tables} - {names_index}
    unwanted = set()
    for number, section in enumerate(sections):
        if section.flags & _LOADED:
            continue
        is_for_symbols = number in symbol_tables or number in string_tables or section.link in symbol_tables
        is_debug_information = names.startswith((b".debug", b".zdebug"), section.name)
        if is_for_symbols or is_debug_information:
            unwanted.add(number)
    return unwanted


def _end_of_mapped_part(file: BinaryIO, header: Header) -> int:
    """The offset after the last byte that the loader reads."""
    table_size = header.segment_count * _SEGMENT.size
    end = header.segments_at + table_size
    for offset, size in _SEGMENT.iter_unpack(_read(file, header.segments_at, table_size)):
        end = max(end, offset + size)
    return end


def _stripped_content(file: BinaryIO) -> bytearray | None:
    """The file without its symbols, or None if it must stay as it is."""
    start = file.read(_HEADER.size)
    if not start.startswith(_MAGIC):
        return None
    header = Header._make(_HEADER.unpack(start))
    if header.kind not in _LINKED_TYPES or header.machine not in _HOST_MACHINES or not header.section_count:
        return None

    table_size = header.section_count * _SECTION.size
    table = _read(file, header.sections_at, table_size)
    sections = [Section._make(fields) for fields in _SECTION.iter_unpack(table)]
    names_section = sections[header.names_index]
    names = _read(file, names_section.offset, names_section.size)
    unwanted = _unwanted_sections(sections, names, header.names_index)
    if not unwanted:
        return None

    mapped_end = _end_of_mapped_part(file, header)
    known_end = max(mapped_end, header.sections_at + table_size, *(section.end for section in sections))
    # Data after the last section is a signature or a payload, which may depend on every byte before it.
    if _read(file, known_end, 1 << 16).strip(b"\0"):
        return None
    return _copy_without(file, sections, unwanted, mapped_end)


def _copy_without(file: BinaryIO, sections: list[Section], unwanted: set[int], mapped_end: int) -> bytearray:
    """Copy the mapped part, then the other sections that stay, then a new table of sections."""
    result = bytearray(_read(file, 0, mapped_end))
    new_sections = []
    for number, section in enumerate(sections):
        if number in unwanted:
            new_sections.append(Section())
            if section.end <= mapped_end:
                result[section.offset : section.end] = bytes(section.end - section.offset)
        elif section.end > mapped_end and section.kind != _NO_BITS:
            _pad(result, 16)
            new_sections.append(section._replace(offset=len(result)))
            result += _read(file, section.offset, section.size)
        else:
            new_sections.append(section)
    _pad(result, 8)
    struct.pack_into("<Q", result, _SECTION_TABLE_FIELD, len(result))
    for section in new_sections:
        result += _SECTION.pack(*section)
    return result


def _pad(content: bytearray, alignment: int) -> None:
    content.extend(bytes(-len(content) % alignment))


def strip_file(path: str) -> None:
    if os.path.islink(path):
        return
    with open(path, "rb") as file:
        try:
            content = _stripped_content(file)
        except (struct.error, IndexError, OverflowError, MemoryError):  # It only looks like a program.
            return
    if content:
        # The file is replaced and not edited: it may be running, or be a hard link into an installer's cache.
        with open(f"{path}.stripped", "wb") as copy:
            copy.write(content)
        shutil.copymode(path, copy.name)
        os.replace(copy.name, path)


def strip_files(paths: Iterable[str]) -> None:
    for path in paths:
        name = os.path.basename(path)
        if name.endswith(".so") or ".so." in name or os.path.dirname(path).endswith("/bin"):
            strip_file(path)


def _files_below(roots: Iterable[str]) -> Iterator[str]:
    for root in roots:
        for folder, _, names in os.walk(os.path.abspath(root)):
            for name in names:
                yield os.path.join(folder, name)


if __name__ == "__main__":
    strip_files(_files_below(sys.argv[1:]))
