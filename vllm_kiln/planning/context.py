"""A build context: names mapped to contents, written as a folder or as a tar stream."""

from __future__ import annotations

import hashlib
import io
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar

from vllm_kiln._util.files import file_sha256, is_program, source_files
from vllm_kiln._util.user_files import read_text
from vllm_kiln.errors import BuildError, UsageError
from vllm_kiln.oci.tars import Entry, blocks_of, file_header, folder_header, tar_stream

_LISTING = ".rendered-files"


@dataclass(frozen=True)
class LoadedFile:
    """A small file, as it was when it was read."""

    data: bytes
    executable: bool = False


@dataclass(frozen=True)
class Generated:
    """A file that is made only when it is sent. It is known by its sources, as its bytes differ between machines."""

    make: Callable[[], bytes]
    made_from: str


@dataclass(frozen=True)
class HashedFile:
    """A file that may be too large for memory. It is checked against its hash as it is sent."""

    path: Path
    sha256: str
    size: int
    executable: bool = False


@dataclass(frozen=True)
class EmptyFolder:
    pass


Input = bytes | LoadedFile | Generated | HashedFile | EmptyFolder
"""A file of a plan. No later edit can change it."""


Content = Input | Path
AnyContent = TypeVar("AnyContent", bound=Content)


def under(folder: str, files: Mapping[str, AnyContent]) -> dict[str, AnyContent]:
    return {f"{folder}/{name}": content for name, content in files.items()}


def user_script(path: Path) -> Input:
    """bash takes a carriage return or a byte order mark for a part of the command."""
    try:
        return LoadedFile(read_text(path).encode(), is_executable(path))
    except UsageError:
        with reading(path), path.open("rb") as stream:
            if stream.readline(1000).endswith(b"\r\n"):
                raise
        return hashed_file(path)  # A vendor's installer carries an archive, which must stay as it is.


def hashed_file(path: Path) -> HashedFile:
    with reading(path):
        return HashedFile(path, file_sha256(path), path.stat().st_size, is_executable(path))


def file_bytes(path: Path) -> bytes:
    with reading(path):
        return path.read_bytes()


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"{path}: cannot be read: {error.strerror}.", "The build needs it. Make it readable."
        ) from None


def is_executable(content: Content) -> bool:
    """Only this bit carries over, so that a user's umask does not reach the image."""
    if isinstance(content, Path):
        return is_program(content)
    return isinstance(content, LoadedFile | HashedFile) and content.executable


def identity(content: Input) -> str:
    """Two inputs with the same identity are the same in a build context."""
    if isinstance(content, EmptyFolder):
        return "an empty folder"
    if isinstance(content, Generated):
        return content.made_from
    digest = content.sha256 if isinstance(content, HashedFile) else hashlib.sha256(_data(content)).hexdigest()
    return f"{digest} executable" if is_executable(content) else digest


def write_folder(files: Mapping[str, Content], folder: Path) -> None:
    for name, content in files.items():
        target = folder / name
        if isinstance(content, EmptyFolder):
            target.mkdir(parents=True, exist_ok=True)
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        with _opened(content) as (source, _), target.open("wb") as stream:
            stream.writelines(blocks_of(source))
        os.chmod(target, _mode(content))


def write_context(files: dict[str, Content], folder: Path) -> None:
    """Replace what an earlier render wrote, and never anything else."""
    listing = folder / _LISTING
    ours = set(os.fsdecode(listing.read_bytes()).splitlines()) if listing.is_file() else set()
    present = source_files(folder)
    if foreign := sorted(present.keys() & files.keys() - ours):
        raise UsageError(
            f"{folder / foreign[0]} exists, and was not written by `render`.", "Choose another --out folder."
        )
    for name in present.keys() & ours:
        present[name].unlink()
    # A folder that is left behind, even empty, would be a part of the next build.
    old_paths = set()
    for name in ours:
        old_paths.add(folder / name)
        old_paths.update(folder / parent for parent in Path(name).parents)
    for path in sorted(old_paths, reverse=True):
        if path.resolve().parent.is_relative_to(folder.resolve()):
            with suppress(OSError):
                path.rmdir()
    names = "".join(f"{name}\n" for name in sorted(files))
    write_folder({_LISTING: os.fsencode(names), **files}, folder)


def write_tar(files: Mapping[str, Content], stream: IO[bytes]) -> None:
    stream.writelines(tar_stream(entries_of(files)))


def entries_of(files: Mapping[str, Content]) -> Iterator[Entry]:
    for name, content in sorted(files.items()):
        if isinstance(content, EmptyFolder):
            yield folder_header(name), None
        else:
            with _opened(content) as (source, size):
                yield file_header(name, size, _mode(content)), source


def changed_meanwhile(path: Path) -> BuildError:
    return BuildError(
        f"{path} changed after this run had read it, so the image would not match its recorded inputs.",
        "Run the command again. The layers that were finished are kept.",
    )


def _mode(content: Content) -> int:
    return 0o755 if isinstance(content, EmptyFolder) or is_executable(content) else 0o644


def _data(content: bytes | LoadedFile) -> bytes:
    return content if isinstance(content, bytes) else content.data


@contextmanager
def _opened(content: Content) -> Iterator[tuple[IO[bytes] | _CheckingReader, int]]:
    if isinstance(content, Generated):
        content = content.make()
    if isinstance(content, bytes | LoadedFile):
        yield io.BytesIO(_data(content)), len(_data(content))
    elif isinstance(content, Path):
        with content.open("rb") as stream:
            yield stream, content.stat().st_size
    elif isinstance(content, HashedFile):
        try:
            stream = content.path.open("rb")
        except OSError:
            raise changed_meanwhile(content.path) from None
        with stream:
            yield _CheckingReader(content, stream), content.size


class _CheckingReader:
    """Reads a hashed file, and fails before it hands over the end of any other content."""

    def __init__(self, file: HashedFile, stream: IO[bytes]) -> None:
        self._file = file
        self._stream = stream
        self._left = file.size
        self._digest = hashlib.sha256()

    def read(self, size: int = -1, /) -> bytes:
        size = self._left if size < 0 else min(size, self._left)
        block = self._stream.read(size)
        self._digest.update(block)
        self._left -= size
        ends_wrong = self._left == 0 and self._digest.hexdigest() != self._file.sha256
        if len(block) < size or ends_wrong:
            raise changed_meanwhile(self._file.path)
        return block
