"""What `[files]` and `serve.start_scripts` put in an image, and where they may not put it."""

import json
import posixpath
import re
import stat
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name

from vllm_kiln._util.source_trees import AllIgnoredError, SourceTree, list_tree
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.secrets import how_to_allow, names_of, secrets_in_config
from vllm_kiln.devices.values import matches_any, refuse_links_out
from vllm_kiln.errors import UsageError, first_few
from vllm_kiln.planning.context import Input, hashed_file, reading, user_script

MODEL_FOLDER = "/opt/model"
_START_SCRIPTS = "/opt/kiln/start"
# A umask decides who else may write, so those bits would make the same file differ between machines.
_KEPT_BITS = 0o755
_IN_A_PACKAGE = re.compile(r"/(?:site|dist)-packages/(\w+)")
_RESERVED = ("/opt/kiln", "/dev", "/proc", "/sys", "/inputs", "/scratch", "/kiln-downloads", "/kiln-capture")
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


@dataclass(frozen=True)
class TeamFiles:
    inputs: Mapping[str, Input]
    """What in_image/install_files.py is given. A user's names are only ever data in its JSON."""
    targets: Mapping[str, str]
    """The path that each of them gets in the image."""


def team_files(device: Device) -> TeamFiles:
    entries: list[object] = []
    inputs: dict[str, Input] = {}
    targets: dict[str, str] = {}

    def add(target: str, mode: int, content: Input | None) -> None:
        source = f"contents/{len(entries)}" if content else ""
        entries.append({"target": target, "mode": mode, "source": source})
        if content:
            inputs[source] = content
            targets[source] = target

    for target, path in _targets_and_sources(device):
        _check_target(target, device)
        if path.is_dir():
            add(target, _folder_mode(path), None)
        else:
            _check_file(path, device)
            add(target, path.stat().st_mode & _KEPT_BITS, hashed_file(path))
    for script in map(Path, device.spec.serve.start_scripts):
        add(f"{_START_SCRIPTS}/{script.name}", 0o644, user_script(script))
    if entries:
        inputs["files.json"] = json.dumps(entries, indent=1).encode()
    return TeamFiles(inputs, targets)


def _targets_and_sources(device: Device) -> Iterator[tuple[str, Path]]:
    for target, source in _entries(device):
        if source.is_file():
            yield target, source
            continue
        if not source.is_dir():
            raise UsageError(f"{device.file}: files: {source} is no file or folder.", "Name one that is.")
        tree = _list_folder(device, target, source)
        refuse_links_out(source, (*tree.files, *tree.empty_folders), device.files)
        if tree.notices:
            raise UsageError(f"{device.file}: files: {tree.notices[0]}", "Correct that entry, or remove it.")
        yield target, source
        for name in (*tree.empty_folders, *tree.files):
            yield posixpath.join(target, name), source / name


def _entries(device: Device) -> Iterator[tuple[str, Path]]:
    """Each source, with the path that it gets in the image."""
    for target, name in device.spec.files.items():
        source = Path(name)
        if source.is_file() and target.endswith("/"):
            yield target + source.name, source
        elif name:
            yield target.rstrip("/"), source


def _list_folder(device: Device, target: str, folder: Path) -> SourceTree:
    """What git ignores may be the model's weights, or a secret. Only the user knows which."""
    rule = device.spec.git_ignored
    if rule != "refuse":
        return list_tree(folder, with_ignored=rule == "copy")
    remedy = (
        'Above the first table of that file, write git_ignored = "copy" to put such files in the image, '
        'or git_ignored = "skip" to leave them out.'
    )
    try:
        tree = list_tree(folder)
    except AllIgnoredError as error:
        raise UsageError(f"{device.file}: files: {error.problem}", remedy) from None
    listed_targets = {place for place, _ in _entries(device)}
    ignored = [*tree.ignored, *tree.links_to_ignored]
    if left_out := [name for name in ignored if posixpath.join(target, name) not in listed_targets]:
        raise UsageError(f"{device.file}: files: git ignores {first_few(left_out, 5)} in {folder}.", remedy)
    return tree


def _folder_mode(folder: Path) -> int:
    """A folder like /tmp was made so on purpose. Setgid is dropped, as folders inherit it from a shared parent."""
    mode = folder.stat().st_mode
    return mode & 0o1777 if mode & stat.S_ISVTX else mode & _KEPT_BITS


def _check_file(file: Path, device: Device) -> None:
    if file.stat().st_mode & (stat.S_ISUID | stat.S_ISGID):
        raise UsageError(
            f"{device.file}: files: {file} is setuid or setgid. In the image it would run as root, "
            "so that bit is not copied.",
            "Remove the bit with `chmod ug-s`. If the image needs it, set it there in a script step.",
        )
    with reading(file), file.open("rb") as stream:
        start = stream.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise UsageError(
            f"{device.file}: files: {file} is a Git LFS pointer, and not the file that it stands for.",
            "Run `git lfs pull`. In CI, check the repository out with LFS.",
        )
    secret_names = list(names_of(secrets_in_config(file), device.spec.not_secret))
    if secret_names:
        name = secret_names[0]
        raise UsageError(
            f"{device.file}: files: {file} contains {name}, which would be stored in the image.",
            f"Leave that file out, and mount it at run time.{how_to_allow(name)}",
        )


def _check_target(target: str, device: Device) -> None:
    where = f"{device.file}: files: {target}"
    found = _IN_A_PACKAGE.search(target)
    package = canonicalize_name(found[1]) if found else ""
    if package and matches_any(package, device.spec.python.protected):
        raise UsageError(
            f"{where} is in the package {package}, which python.protected keeps as it is.",
            "Copy the file elsewhere. To change that package, write a patch (docs/guides/patch.md).",
        )
    reserved = list(_RESERVED)
    if device.spec.serve.model:
        reserved.append(MODEL_FOLDER)
    if package == "vllm-kiln-plugin" or any(Path(target).is_relative_to(folder) for folder in reserved):
        raise UsageError(
            f"{where} belongs to vllm-kiln or to the system.", "Choose another, such as /opt/team."
        )
