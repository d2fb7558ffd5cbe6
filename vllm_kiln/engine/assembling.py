"""Put an image together from tar files, with nothing in it that tells when or where they were made."""

import hashlib
import io
import json
import posixpath
import re
import struct
import tarfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from vllm_kiln._util.files import file_sha256
from vllm_kiln.engine.archives import BLOCK, opened
from vllm_kiln.engine.client import DISK_REMEDY, Engine, Image
from vllm_kiln.engine.transfers import error_in
from vllm_kiln.errors import UnavailableError

FILE_TIME = 1_500_000_000
"""No file is later. It is a constant, so that a layer stays the same from one commit to the next."""
_BYTECODE = re.compile(r"(.*)__pycache__/([^./]+)\.[^/]+\.pyc")
# Bytecode starts with a magic number, flags, and the time of its source.
_FLAGS_AND_TIME, _AFTER_MAGIC = struct.Struct("<II"), 4
_LASTING_ATTRIBUTE = re.compile(r"SCHILY\.xattr\.(?!user\.(fuse)?overlay|trusted\.overlay|security\.selinux)")


def write_timeless(
    source: Path, target: Path, latest: int = FILE_TIME, leaves_out: Callable[[str], object] = lambda _: False
) -> str:
    """Copy a layer with fixed times, and return its digest.

    Python trusts bytecode that has the time and size of its source. So a source gets a time made from its content,
    and the bytecode that was made from it follows.
    """
    with tarfile.open(source) as layer, tarfile.open(target, "w", format=tarfile.PAX_FORMAT) as copy:
        sources = {
            it.name: (int(it.mtime), FILE_TIME - zlib.crc32(opened(layer, it).read()) % (FILE_TIME // 3))
            for it in layer
            if it.isfile() and it.name.endswith(".py") and it.mtime > FILE_TIME
        }
        for member in (it for it in layer if not leaves_out(it.name)):
            content = opened(layer, member) if member.isfile() else None
            compiled = _BYTECODE.fullmatch(member.name)
            if content and compiled and (times := sources.get(f"{compiled[1]}{compiled[2]}.py")):
                content = io.BytesIO(_with_source_time(content.read(), *times))
            if (name := member.linkname if member.islnk() else member.name) in sources:
                member.mtime = sources[name][1]
            else:
                member.mtime = min(int(member.mtime), FILE_TIME if name.endswith(".py") else latest)
            member.uname = member.gname = ""
            member.pax_headers = {k: v for k, v in member.pax_headers.items() if _LASTING_ATTRIBUTE.match(k)}
            copy.addfile(member, content)
    return f"sha256:{file_sha256(target)}"


def _with_source_time(bytecode: bytes, old: int, new: int) -> bytes:
    if not bytecode.startswith(_FLAGS_AND_TIME.pack(0, old), _AFTER_MAGIC):
        return bytecode
    rest = bytecode[_AFTER_MAGIC + _FLAGS_AND_TIME.size :]
    return bytecode[:_AFTER_MAGIC] + _FLAGS_AND_TIME.pack(0, new) + rest


def load_assembled(
    engine: Engine, config: Mapping[str, Any], layers: Sequence[Path | None], tag: str
) -> Image:
    """A layer may be None if Docker's own store has it already, on the same layers."""
    content = json.dumps(config, sort_keys=True, separators=(",", ":")).encode()
    config_name = f"{hashlib.sha256(content).hexdigest()}.json"
    names = [f"{digest.removeprefix('sha256:')}.tar" for digest in config["rootfs"]["diff_ids"]]
    listing = [{"Config": config_name, "RepoTags": [tag], "Layers": names}]
    files: dict[str, bytes | Path] = {"manifest.json": json.dumps(listing).encode(), config_name: content}
    files |= dict.fromkeys(names, b"") | {name: it for name, it in zip(names, layers, strict=True) if it}
    reason = next(filter(None, map(error_in, list(engine.api.load_image(_tar_stream(files)) or ()))), "")
    if not reason and (image := engine.find(tag)):
        return image
    raise UnavailableError(f"The engine did not take {tag}: {reason or 'it gave no reason'}", DISK_REMEDY)


def _tar_stream(files: Mapping[str, bytes | Path]) -> Iterator[bytes]:
    for name, content in files.items():
        entry = tarfile.TarInfo(posixpath.normpath(name))
        entry.size = len(content) if isinstance(content, bytes) else content.stat().st_size
        yield entry.tobuf()
        with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as stream:
            yield from iter(partial(stream.read, BLOCK), b"")
        if padding := -entry.size % tarfile.BLOCKSIZE:
            yield bytes(padding)
    yield bytes(2 * tarfile.BLOCKSIZE)
