"""The user's own files that are read to load a device and to build it, as they go into an archive of inputs."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from vllm_kiln._util import paths
from vllm_kiln._util.source_trees import list_tree
from vllm_kiln._util.user_files import read_text, read_toml, user_path
from vllm_kiln.devices.catalog import Device
from vllm_kiln.devices.reading import read_spec
from vllm_kiln.devices.requirements import Direct
from vllm_kiln.devices.schema import Spec
from vllm_kiln.devices.values import requirements_files
from vllm_kiln.downloads import model_files
from vllm_kiln.locking.lock_file import LOCK_NAME
from vllm_kiln.offline.secret_free import refuse_secrets, without_secrets

SOURCE = "source"
# An archive has no empty folders. With this file, a folder also passes for a Python project.
_PLACEHOLDER = "pyproject.toml"


def source_members(device: Device, scratch: Path) -> tuple[dict[str, Path], list[str]]:
    """The files by their names in the archive, and the folders for --images. They lie as they do here.

    A file that must differ from the user's is written to `scratch`.
    """
    settings = set(_settings_files(device))
    built_from = set(_build_files(device))
    # The build copies or hashes those, so they cannot be cleaned as the settings are.
    refuse_secrets(device, built_from)

    scratch.mkdir(parents=True, exist_ok=True)
    contents = {path: path for path in built_from | settings}
    for number, path in enumerate(sorted(settings - built_from)):
        text = read_text(path)
        cleaned = without_secrets(text, path, device)
        if cleaned != text:
            contents[path] = scratch / str(number)
            contents[path].write_text(cleaned, encoding="utf-8")

    empty = scratch / "empty"
    empty.touch()
    for path in _needed_only_to_exist(device, set(contents)):
        contents[path] = empty
    folders = [file.parent for file in device.users_files]
    contents |= _links_to(contents, folders)
    if not contents:
        return {}, []

    parents = [path.parent for path in contents] + [folder.parent.parent for folder in folders]
    top = Path(os.path.commonpath(parents))
    members = {str(SOURCE / path.relative_to(top)): contents[path] for path in sorted(contents)}
    images = [str(SOURCE / folder.parent.relative_to(top)) for folder in reversed(folders)]
    return members, list(dict.fromkeys(images))


def _settings_files(device: Device) -> Iterator[Path]:
    """What loading the device reads. The other site gets the image of a base's Dockerfile, and does not build it."""
    for file in device.users_files:
        folder = user_path(file.parent)
        yield file
        yield from (path for path in file.parent.iterdir() if LOCK_NAME.fullmatch(path.name))
        for requirements in read_spec(file)[0].python.requirements:
            yield from requirements_files(Path(requirements), folder)
        checks = read_toml(file).get("smoke", {}).get("checks")
        if isinstance(checks, str):
            yield user_path(checks.replace("\\", "/"), folder)
    if device.spec.base.dockerfile:
        yield from _users_paths([device.spec.base.dockerfile])


def _build_files(device: Device) -> Iterator[Path]:
    spec = device.spec
    places = _build_places(spec)
    if spec.vllm.tree and not device.source_pin:
        places.append(spec.vllm.tree.path)
    for path in _users_paths(places):
        yield from _files_of(path)
    for path in _users_paths(spec.files.values()):
        yield from _files_of(path, with_ignored=spec.git_ignored == "copy")
    for model in _users_paths([spec.serve.model]):
        yield from (model / name for name in model_files.needed_in(model))


def _build_places(spec: Spec) -> list[str]:
    places = [spec.template, *spec.vllm.patches, *spec.kernels.patches, *spec.serve.start_scripts]
    for entry in (*spec.python.packages, *spec.python.constraints, *spec.vllm.build_packages):
        direct = Direct.of(entry)
        if direct:
            places.append(direct.place)
    for step in spec.steps:
        places += [step.package, step.source, step.script]
    return places


def _needed_only_to_exist(device: Device, packed: set[Path]) -> Iterator[Path]:
    """A device file is not valid without what it names, such as a Docker context or a file that a child removes."""
    filled = {folder for path in packed for folder in path.parents}
    for file in device.users_files:
        spec = read_spec(file)[0]
        places = [*_build_places(spec), *spec.files.values()]
        places += [spec.base.dockerfile, spec.base.context, spec.serve.model]
        if spec.vllm.tree:
            places.append(spec.vllm.tree.path)
        for path in _users_paths(places):
            if path not in packed and path not in filled:
                yield path / _PLACEHOLDER if path.is_dir() else path


def _links_to(contents: dict[Path, Path], folders: Iterable[Path]) -> dict[Path, Path]:
    """A device file may name a file by a link, while its settings have the real path."""
    links = {}
    for folder in folders:
        for name, target in list_tree(folder).files.items():
            if target in contents:
                links[folder / name] = contents[target]
    return links


def _users_paths(places: Iterable[str]) -> Iterator[Path]:
    for path in map(Path, places):
        if path.is_absolute() and not path.is_relative_to(paths.BUILT_IN_DEVICES):
            yield path


def _files_of(path: Path, *, with_ignored: bool = False) -> list[Path]:
    if not path.is_dir():
        return [path]
    return [path / name for name in list_tree(path, with_ignored=with_ignored).files]
