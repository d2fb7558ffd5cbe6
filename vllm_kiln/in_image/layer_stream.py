"""Write a container's files as the tar stream that capture_changes.py describes."""

import os
import stat
import struct
import sys
import tarfile
from collections.abc import Collection, Iterable
from typing import BinaryIO

from layer_packing import source_of
from source_times import LATEST_TIME, time_of_source
from tree_changes import extended_attributes

_WHITEOUT = ".wh."
_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
    stat.S_IFCHR: tarfile.CHRTYPE,
    stat.S_IFBLK: tarfile.BLKTYPE,
}
# Bytecode starts with a magic number, its flags, and the time of its source.
_BYTECODE_START = struct.Struct("<4sII")
_BLOCK = 1 << 20


class LayerStream:
    def __init__(self, output: BinaryIO, changed: Iterable[str]) -> None:
        self._output = output
        self._new_sources = dict(filter(None, map(_retimed_source, changed)))
        self._first_names: dict[tuple[int, ...], str] = {}

    def send_layer(self, name: str, paths: Collection[str], removed: Collection[str]) -> None:
        if not (paths or removed):
            return
        self._send_header(tarfile.TarInfo(f"/layer/{name}"))
        self._first_names.clear()  # A hard link cannot reach into another layer.
        whiteouts = {
            os.path.join(os.path.dirname(path), _WHITEOUT + os.path.basename(path)) for path in removed
        }
        for path in sorted(_with_folders({*paths, *whiteouts})):
            if path in whiteouts:
                self._send_header(tarfile.TarInfo(path[1:]))
            else:
                self._send_path(path)

    def end(self) -> None:
        self._send_header(tarfile.TarInfo("/end"))
        self._output.write(bytes(2 * tarfile.BLOCKSIZE))

    def _send_path(self, path: str) -> None:
        status = os.lstat(path)
        if stat.S_ISSOCK(status.st_mode):  # Its program has ended, and tar has no such type.
            return
        if os.path.basename(path).startswith(_WHITEOUT):
            sys.exit(
                f"{path} cannot be in an image, where a name that starts with {_WHITEOUT} removes a file."
            )
        header = self._header(path, status)
        self._send_header(header)
        if header.size:
            self._send_content(path, header.size)

    def _header(self, path: str, status: os.stat_result) -> tarfile.TarInfo:
        header = tarfile.TarInfo(path[1:])
        header.type = _TYPES[stat.S_IFMT(status.st_mode)]
        header.mode = stat.S_IMODE(status.st_mode)
        header.uid = status.st_uid
        header.gid = status.st_gid
        header.mtime = int(status.st_mtime)
        if header.issym():
            header.linkname = os.readlink(path)
        else:
            attributes = extended_attributes(path)
            header.pax_headers = {f"SCHILY.xattr.{name}": value for name, value in attributes.items()}
        if header.isdir():  # Engines differ in when they move a folder's time.
            header.mtime = LATEST_TIME
        elif header.ischr() or header.isblk():
            header.devmajor = os.major(status.st_rdev)
            header.devminor = os.minor(status.st_rdev)
        elif header.isfile():
            self._describe_file(header, path, status)
        return header

    def _describe_file(self, header: tarfile.TarInfo, path: str, status: os.stat_result) -> None:
        if path in self._new_sources:
            header.mtime = self._new_sources[path][1]
        # An overlay parts a lower layer's hard links when one is changed, and may still give them one inode number.
        file = (status.st_dev, status.st_ino, status.st_mode, status.st_size, status.st_ctime_ns)
        first_name = self._first_names.setdefault(file, header.name)
        if status.st_nlink > 1 and first_name != header.name:
            header.type = tarfile.LNKTYPE
            header.linkname = first_name
        else:
            header.size = status.st_size

    def _send_header(self, header: tarfile.TarInfo) -> None:
        self._output.write(header.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape"))

    def _send_content(self, path: str, size: int) -> None:
        sent = 0
        with open(path, "rb", buffering=0) as file:
            while block := file.read(min(_BLOCK, size - sent)):
                if sent == 0 and path.endswith(".pyc"):
                    block = self._with_new_source_time(block, source_of(path))
                self._output.write(block)
                sent += len(block)
        if sent != size:
            sys.exit(f"{path} changed after the step had ended. End the programs that the step starts.")
        self._output.write(bytes(-size % tarfile.BLOCKSIZE))

    def _with_new_source_time(self, bytecode: bytes, source: str) -> bytes:
        """Bytecode that was valid for its source stays valid when the source gets another time."""
        if source not in self._new_sources or len(bytecode) < _BYTECODE_START.size:
            return bytecode
        old_time, new_time = self._new_sources[source]
        magic, flags, recorded_time = _BYTECODE_START.unpack_from(bytecode)
        if flags or recorded_time != old_time:
            return bytecode
        return _BYTECODE_START.pack(magic, flags, new_time) + bytecode[_BYTECODE_START.size :]


def _retimed_source(path: str) -> tuple[str, tuple[int, int]] | None:
    """A Python file that has the time of this build, with that time and the one that it gets in the layer."""
    if not path.endswith(".py"):
        return None
    status = os.lstat(path)
    if not stat.S_ISREG(status.st_mode) or status.st_mtime <= LATEST_TIME:
        return None
    return path, (int(status.st_mtime), time_of_source(path))


def _with_folders(paths: set[str]) -> set[str]:
    """An engine would make a missing folder with its own mode and owner."""
    folders: set[str] = set()
    for path in paths:
        folder = os.path.dirname(path)
        while folder != "/" and folder not in folders:
            folders.add(folder)
            folder = os.path.dirname(folder)
    return paths | folders
