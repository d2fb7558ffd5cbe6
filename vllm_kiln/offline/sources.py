"""The user's own files that are read to load a device and to build it, as they go into an archive of inputs."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln._util import paths
from vllm_kiln._util.files import value_sha256
from vllm_kiln._util.source_trees import list_tree
from vllm_kiln._util.user_files import read_text, read_toml, user_path
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.reading import read_spec
from vllm_kiln.devices.requirements import Direct
from vllm_kiln.devices.schema import Spec
from vllm_kiln.devices.values import requirements_files
from vllm_kiln.downloads import model_files
from vllm_kiln.errors import UsageError
from vllm_kiln.locking.lock_file import LOCK_NAME
from vllm_kiln.offline.secret_free import refuse_secrets, without_secrets

SOURCE = "source"
FIRST_RELEASE = paths.BUILT_IN_DEVICES / "first-release.json"
# An archive has no empty folders. With this file, a folder also passes for a Python project.
_PLACEHOLDER = "pyproject.toml"


def source_members(device: Device, scratch: Path) -> tuple[dict[str, Path], list[str]]:
    """The files by their names in the archive, and the folders for --images. They keep the layout that they have here.

    A file that must differ from the user's is written to `scratch`.
    """
    contents = _DeviceFiles(device, scratch, built_in=False).contents()
    folders = device.users_folders
    if not contents:
        return {}, []

    parents = [path.parent for path in contents] + [folder.parent.parent for folder in folders]
    top = Path(os.path.commonpath(parents))
    members = {str(SOURCE / path.relative_to(top)): contents[path] for path in sorted(contents)}
    images = [str(SOURCE / folder.parent.relative_to(top)) for folder in reversed(folders)]
    return members, list(dict.fromkeys(images))


def built_in_files(exported: Device, scratch: Path) -> dict[Path, Path]:
    """What the tool's wheel may take from images/. In a checkout, users keep devices of their own there too."""
    packed = [_DeviceFiles(exported, scratch, built_in=True).contents()]
    others = Catalog([paths.STAND_INS])
    for name in others.names():
        with suppress(UsageError):  # Another device that is broken, or that has a secret, stays behind.
            packed.append(_DeviceFiles(others.load(name), scratch, built_in=True).contents())
    contents = {FIRST_RELEASE: FIRST_RELEASE}
    for files in packed:
        for path, content in files.items():
            # One device may use a file that another removes, and so packs empty.
            if path not in contents or content.stat().st_size:
                contents[path] = content
    return contents


@dataclass(frozen=True)
class _DeviceFiles:
    """One device's files: either those in the tool's images/ folder or the others."""

    device: Device
    scratch: Path
    built_in: bool

    def contents(self) -> dict[Path, Path]:
        """Each path, and the file that has the content that goes into the archive."""
        built_from = set(self._build_files())
        # The build copies or hashes those, so they cannot be cleaned as the settings are.
        refuse_secrets(self.device, built_from)
        contents = {path: path for path in built_from}
        for path in set(self._settings_files()) - built_from:
            contents[path] = self._clean_copy(path)
        for path in self._needed_only_to_exist(set(contents)):
            contents[path] = self._write_scratch_file("")
        return contents | _links_to(contents, [file.parent for file in self._device_files])

    @property
    def _device_files(self) -> list[Path]:
        return self._paths(map(str, self.device.files))

    def _paths(self, places: Iterable[str]) -> list[Path]:
        found = [Path(place) for place in places if os.path.isabs(place)]
        return [path for path in found if path.is_relative_to(paths.BUILT_IN_DEVICES) == self.built_in]

    def _clean_copy(self, path: Path) -> Path:
        if LOCK_NAME.fullmatch(path.name):  # A lock has no addresses.
            return path
        text = read_text(path)
        cleaned = without_secrets(text, path, self.device)
        return path if cleaned == text else self._write_scratch_file(cleaned)

    def _write_scratch_file(self, text: str) -> Path:
        self.scratch.mkdir(parents=True, exist_ok=True)
        file = self.scratch / value_sha256(text)
        file.write_text(text, encoding="utf-8")
        return file

    def _settings_files(self) -> Iterator[Path]:
        """What loading the device reads. The other site gets the image of a Dockerfile, and does not build it."""
        for file in self._device_files:
            folder = user_path(file.parent)
            yield file
            if file in self.device.chain:
                yield from (path for path in file.parent.iterdir() if LOCK_NAME.fullmatch(path.name))
            for requirements in read_spec(file)[0].python.requirements:
                yield from requirements_files(Path(requirements), folder)
            checks = read_toml(file).get("smoke", {}).get("checks")
            if isinstance(checks, str):
                yield user_path(checks.replace("\\", "/"), folder)
        yield from self._paths([self.device.spec.base.dockerfile])

    def _build_files(self) -> Iterator[Path]:
        spec = self.device.spec
        places = _build_places(spec)
        if spec.vllm.tree and not self.device.source_pin:
            places.append(spec.vllm.tree.path)
        for path in self._paths(places):
            yield from _files_of(path)
        for path in self._paths(spec.files.values()):
            yield from _files_of(path, with_ignored=spec.git_ignored == "copy")
        for model in self._paths([spec.serve.model]):
            yield from (model / name for name in model_files.needed_in(model))
        for model in self._paths(spec.smoke.models):
            yield from (model / name for name in model_files.small_files(model_files.needed_in(model)))

    def _needed_only_to_exist(self, packed: set[Path]) -> Iterator[Path]:
        """A device file is not valid without what it names, such as a Docker context or a file that a child removes."""
        filled = {folder for path in packed for folder in path.parents}
        for file in self._device_files:
            spec = read_spec(file)[0]
            places = [*_build_places(spec), *spec.files.values()]
            places += [spec.base.dockerfile, spec.base.context, spec.serve.model, *spec.smoke.models]
            if spec.vllm.tree:
                places.append(spec.vllm.tree.path)
            for path in self._paths(places):
                if path not in packed and path not in filled:
                    yield path / _PLACEHOLDER if path.is_dir() else path


def _build_places(spec: Spec) -> list[str]:
    places = [spec.template, *spec.vllm.patches, *spec.kernels.patches, *spec.serve.start_scripts]
    places += spec.python.setup_scripts
    for entry in (*spec.python.packages, *spec.python.constraints, *spec.vllm.build_packages):
        direct = Direct.of(entry)
        if direct:
            places.append(direct.place)
    for step in spec.steps:
        places += [step.package, step.source, step.script]
    return places


def _links_to(contents: dict[Path, Path], folders: Iterable[Path]) -> dict[Path, Path]:
    """A device file may name a file by a link, while its settings have the real path."""
    links = {}
    for folder in folders:
        for name, target in list_tree(folder).files.items():
            if target in contents:
                links[folder / name] = contents[target]
    return links


def _files_of(path: Path, *, with_ignored: bool = False) -> list[Path]:
    if not path.is_dir():
        return [path]
    return [path / name for name in list_tree(path, with_ignored=with_ignored).files]
