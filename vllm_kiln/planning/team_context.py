"""The context of a team's Dockerfile. It is listed once, and the builder is sent exactly that list."""

import os
import posixpath
import stat
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln._util.files import SKIPPED_FOLDERS, value_sha256
from vllm_kiln.locking.lock_file import LOCK_NAME
from vllm_kiln.oci.tars import FILE_TIME, Entry, file_header
from vllm_kiln.planning.context import (
    EmptyFolder,
    HashedFile,
    entries_of,
    hashed_file,
    identity,
    reading,
    write_folder,
)
from vllm_kiln.planning.dockerignore import TOP, Dockerignore, Verdict, may_reach


@dataclass(frozen=True)
class Link:
    target: str


@dataclass(frozen=True)
class Member:
    content: HashedFile | EmptyFolder | Link
    mode: int

    @property
    def content_identity(self) -> str:
        """Of the mode it has only whether a file is a program, so it does not depend on a umask."""
        if isinstance(self.content, Link):
            return f"a link to {self.content.target}"
        return identity(self.content)


@dataclass(frozen=True)
class TeamContext:
    folder: Path
    members: Mapping[str, Member]
    """By their paths in the folder. A folder comes before its contents."""
    sources: Sequence[str]
    """The patterns of all that the Dockerfile copies or mounts."""

    @classmethod
    def read(cls, folder: Path, ignore: Dockerignore, sources: Sequence[str]) -> "TeamContext":
        patterns = [_as_pattern(source) for source in sources]
        # Docker follows a link that COPY names.
        targets = [os.path.relpath((folder / pattern).resolve(), folder.resolve()) for pattern in patterns]
        patterns += map(_as_pattern, targets)
        return cls(folder, dict(_members(folder, "", TOP, ignore, patterns)), patterns)

    @property
    def identity(self) -> str:
        return value_sha256(
            {name: [member.content_identity, member.mode] for name, member in self.members.items()}
        )

    def is_read(self, name: str) -> bool:
        return any(may_reach(source, name) for source in self.sources)

    def tar_entries(self) -> Iterator[Entry]:
        for name, member in self.members.items():
            if isinstance(member.content, Link):
                header = file_header(name, 0, member.mode)
                header.type = tarfile.SYMTYPE
                header.linkname = member.content.target
                yield header, None
                continue
            for header, content in entries_of({name: member.content}):
                header.mode = member.mode
                yield header, content

    def copy_to(self, folder: Path) -> None:
        folder.mkdir()
        for name, member in self.members.items():
            if isinstance(member.content, Link):
                (folder / name).symlink_to(member.content.target)
            else:
                write_folder({name: member.content}, folder)
        # Contents first, since a folder's mode may close it.
        for name, member in reversed(list(self.members.items())):
            os.utime(folder / name, (FILE_TIME, FILE_TIME), follow_symlinks=False)
            if not isinstance(member.content, Link):
                (folder / name).chmod(member.mode)


def _as_pattern(source: str) -> str:
    """As in Docker, a source cannot leave the context."""
    return posixpath.normpath(f"/{source}").lstrip("/") or "*"


def _members(
    top: Path, folder: str, verdict: Verdict, ignore: Dockerignore, sources: Sequence[str]
) -> Iterator[tuple[str, Member]]:
    if verdict.is_ignored and not os.access(top / folder, os.R_OK | os.X_OK):
        return
    with reading(top / folder):
        children = sorted(os.listdir(top / folder))
    for child in children:
        name = posixpath.join(folder, child)
        if _is_left_out(name, sources):
            continue
        path = top / name
        own_verdict = ignore.judge(name, verdict)
        with reading(path):
            mode = path.lstat().st_mode
        if stat.S_ISDIR(mode):
            if own_verdict.is_ignored and not ignore.may_keep_inside(name):
                continue
            inside = list(_members(top, name, own_verdict, ignore, sources))
            if inside or not own_verdict.is_ignored:
                # The owner keeps all rights, so that the copy which BuildKit reads can be removed.
                yield name, Member(EmptyFolder(), stat.S_IMODE(mode) | stat.S_IRWXU)
                yield from inside
        elif own_verdict.is_ignored:
            continue
        elif stat.S_ISLNK(mode):
            yield name, Member(Link(os.readlink(path)), 0o777)
        elif stat.S_ISREG(mode):
            yield name, Member(hashed_file(path), stat.S_IMODE(mode))


def _is_left_out(name: str, sources: Sequence[str]) -> bool:
    """Locks, and git's and Python's folders, change although no input does. They go in only if they are asked for."""
    last_part = posixpath.basename(name)
    if LOCK_NAME.fullmatch(last_part):  # The build itself writes them, so `COPY .` is not enough.
        return name not in sources
    return last_part in SKIPPED_FOLDERS and not any(may_reach(source, name) for source in sources)
