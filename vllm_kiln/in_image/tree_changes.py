"""Find what a command changed in a container, by the state of each watched path before and after it."""

import glob
import os
import stat
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

State = list[Any]
"""The mode comes first."""
Snapshot = dict[str, State]
# What the tool mounts, and what an engine puts into each container.
_NOT_IN_THE_IMAGE = {
    *("/inputs", "/kiln-capture", "/kiln-downloads", "/kiln-site.json", "/scratch"),
    *("/dev", "/proc", "/sys", "/.dockerenv", "/run/.containerenv", "/run/secrets"),
    *("/etc/hostname", "/etc/hosts", "/etc/mtab", "/etc/resolv.conf"),
}
_PACKAGE = "package:"


def watched_patterns(names: Iterable[str]) -> list[str]:
    """Glob patterns for those names. A name is `package:NAME`, or a pattern that may start in `{site}` or `{bin}`."""
    folders = {"site": sysconfig.get_path("purelib"), "bin": os.path.dirname(sys.executable)}
    escaped = {name: glob.escape(folder) for name, folder in folders.items()}
    patterns = []
    for name in names:
        if name.startswith(_PACKAGE):
            for folder in _package_folders(name.removeprefix(_PACKAGE)):
                patterns.append(glob.escape(folder))
                patterns.append(f"{glob.escape(os.path.dirname(folder))}/*.dist-info/RECORD")
        else:
            patterns.append(name.format(**escaped))
    return patterns


def _package_folders(package: str) -> Iterator[str]:
    """Wherever any finder has it, since an editable install brings a finder of its own."""
    for finder in sys.meta_path:
        spec = finder.find_spec(package, None) if hasattr(finder, "find_spec") else None
        if spec:
            yield from map(os.path.realpath, spec.submodule_search_locations or ())


def snapshot(patterns: Iterable[str]) -> Snapshot:
    found: Snapshot = {}
    folders = []
    for path in _real_paths(patterns):
        status = os.lstat(path)
        found[path] = _state(path, status)
        if stat.S_ISDIR(status.st_mode):
            folders.append(path)
    while folders:
        with os.scandir(folders.pop()) as entries:
            for entry in entries:
                if entry.path not in _NOT_IN_THE_IMAGE:
                    status = entry.stat(follow_symlinks=False)
                    found[entry.path] = _state(entry.path, status)
                    if stat.S_ISDIR(status.st_mode):
                        folders.append(entry.path)
    found.pop("/", None)  # A layer cannot describe the root.
    return found


def _real_paths(patterns: Iterable[str]) -> set[str]:
    """A layer must name a file by its real folder. An entry below a link would replace the link."""
    paths = set()
    for pattern in patterns:
        for path in glob.glob(pattern):
            folder, name = os.path.split(path)
            paths.add(os.path.join(os.path.realpath(folder), name))
    return paths


def _state(path: str, status: os.stat_result) -> State:
    """A folder's times change with its entries, which are compared by themselves.

    Any write to a file moves its ctime, and no program can set that back.
    """
    ownership: State = [status.st_mode, status.st_uid, status.st_gid]
    if stat.S_ISDIR(status.st_mode):
        return [*ownership, extended_attributes(path)]
    return [*ownership, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def extended_attributes(path: str) -> dict[str, str]:
    """Without those that the engine keeps for itself."""
    attributes = {}
    with suppress(OSError):  # Some file systems have none.
        for name in os.listxattr(path, follow_symlinks=False):
            if not name.startswith(("user.overlay.", "user.fuseoverlayfs.", "trusted.", "security.selinux")):
                value = os.getxattr(path, name, follow_symlinks=False)
                attributes[name] = value.decode(errors="surrogateescape")
    return attributes


def changed_paths(before: Snapshot, after: Snapshot) -> list[str]:
    return sorted(path for path, state in after.items() if before.get(path) != state)


def removed_paths(before: Snapshot, after: Snapshot) -> list[str]:
    """Only the topmost of each tree, and none whose folder something else has replaced."""
    gone = before.keys() - after.keys()
    return sorted(path for path in gone if _is_still_a_folder(os.path.dirname(path), before, after))


def _is_still_a_folder(path: str, before: Snapshot, after: Snapshot) -> bool:
    """The snapshots decide, since fuse-overlayfs may find a removed folder by its name and yet not list it."""
    if path not in before:  # It is above what is watched.
        return os.path.isdir(path)
    return path in after and stat.S_ISDIR(after[path][0])
