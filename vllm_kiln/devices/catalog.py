"""Find devices by name, and follow their `extends` chains."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path

from vllm_kiln._util import paths
from vllm_kiln._util.user_files import user_path
from vllm_kiln.devices.device import Device, is_built_in
from vllm_kiln.devices.includes import with_includes
from vllm_kiln.devices.lineage import Link, make_device, nearest_commit, specs_of
from vllm_kiln.devices.locked_parents import BuiltInParent, Retired, locked_parent
from vllm_kiln.devices.reading import inconsistencies, merge, read_spec
from vllm_kiln.devices.schema import Spec
from vllm_kiln.devices.secrets import stored_secrets
from vllm_kiln.devices.values import patch_id
from vllm_kiln.errors import UsageError, first_problems, suggestion
from vllm_kiln.host.machine import Machine

FILE_NAME = "device.toml"
DEEPEST_CHAIN = 16
IMAGE_NAME = re.compile(r"[a-z0-9]+([._-][a-z0-9]+)*")
_SETTINGS_FILE = re.compile(r"([^.]+)(\.(to?ml?|tmol|ya?ml|json|ini|cfg|conf|txt))*")


def _name_key(name: str) -> str:
    """Case and punctuation do not tell devices apart."""
    return re.sub(r"[\s._-]", "", name.lower())


class Catalog:
    """The devices in the user's folders, and the built-in ones. A device may extend the one whose name it takes."""

    def __init__(self, user_folders: Sequence[Path] = ()) -> None:
        self.user_folders = tuple(user_folders)
        self._files: dict[str, list[Path]] = {}
        self._read: dict[Path, tuple[Spec, list[str]]] = {}
        self._misnamed: dict[str, Path] = {}
        for folder in dict.fromkeys((paths.BUILT_IN_DEVICES, *map(user_path, user_folders))):
            for file in _device_files(folder):
                same_name = self._files.setdefault(_name_key(file.parent.name), [])
                if same_name and same_name[0].parent.parent == folder:
                    raise UsageError(
                        f"{same_name[0].parent} and {file.parent} name the same device.",
                        "Case and punctuation do not tell devices apart. Rename one folder.",
                    )
                same_name.insert(0, file)
            self._misnamed.update(_misnamed_files(folder))

    def _refuse_misnamed(self, name: str) -> None:
        """A built-in device of that name must not be built in place of a user's misnamed file."""
        if file := self._misnamed.get(_name_key(name)):
            raise UsageError(
                f"{file} is not read, because of its name.",
                f"A device's file is {name.lower()}/{FILE_NAME}, written in TOML. Rename it, or move it away.",
            )

    @staticmethod
    def is_same_name(one: str, other: str) -> bool:
        return _name_key(one) == _name_key(other)

    def names(self) -> list[str]:
        return sorted(files[0].parent.name.lower() for files in self._files.values())

    def select(self, selectors: Iterable[str]) -> list[Device]:
        """Take names, globs and `all`, each possibly a comma-separated list."""
        names = []
        for part in ",".join(selectors).split(","):
            if part.strip():
                names += self._matching(part.strip())
        if not names:
            raise UsageError("--device names no device.", f"The devices are: {', '.join(self.names())}.")
        devices = []
        problems = []
        for name in dict.fromkeys(names):
            try:
                devices.append(self.load(name))
            except UsageError as error:
                problems.append(str(error))
        if problems:
            raise UsageError("\n".join(dict.fromkeys(problems)))
        return devices

    def _matching(self, selector: str) -> list[str]:
        pattern = "*" if selector.lower() == "all" else selector.lower()
        names = self.names()
        matches = [name for name in names if fnmatchcase(name, pattern) or self.is_same_name(name, pattern)]
        if matches:
            return matches
        self._refuse_misnamed(selector)
        raise UsageError(
            f"There is no device {selector!r}.{suggestion(selector, names)}",
            f"The devices are: {', '.join(names)}. Add a folder of your own with --images.",
        )

    def load(self, name: str) -> Device:
        self._refuse_misnamed(name)
        problems: list[str] = []
        links = self._links(self._files[_name_key(name)][0], problems)
        folder = links[0].file.parent
        name = folder.name.lower()
        if not IMAGE_NAME.fullmatch(name) or len(name) > 64:
            problems.append(f"{folder}: rename the folder: up to 64 letters and digits, joined by - or _.")
        if problems:
            raise UsageError("\n".join(dict.fromkeys(problems)))
        device = _on_its_parent(name, links, problems)
        for link in links:
            for file, spec in link.specs.items():
                problems += first_problems(file, list(stored_secrets(spec, device.spec.not_secret)))
        if not problems:
            problems = first_problems(device.file, list(inconsistencies(device.spec)))
        if problems:
            raise UsageError("\n".join(problems))
        return device

    def fitting(self, machine: Machine) -> list[str]:
        """The names of the devices whose PCI ids this host has."""
        devices = []
        for name in self.names():
            with suppress(UsageError):  # A broken file is reported when its own device is asked for.
                devices.append(self.load(name))
        return [device.name for device in devices if machine.chips(device.spec.hardware)]

    def one(self, selector: str) -> Device:
        devices = self.select([selector])
        if len(devices) > 1:
            names = ", ".join(device.name for device in devices)
            raise UsageError(f"--device {selector} names several devices.", f"Choose one of {names}.")
        return devices[0]

    def _link(self, file: Path, problems: list[str]) -> Link:
        def spec_in(path: Path) -> Spec:
            if path not in self._read:
                self._read[path] = read_spec(path)
            spec, found = self._read[path]
            problems.extend(found)
            return spec

        files, found = with_includes(file, spec_in)
        problems += found
        return Link({path: spec_in(path) for path in reversed(files)})

    def _links(self, file: Path, problems: list[str]) -> list[Link]:
        """That device, and then each parent."""
        links = []
        while True:
            links.append(self._link(file, problems))
            chain = [link.file for link in links]
            parent = links[-1].specs[file].extends
            if not parent:
                return links
            self._refuse_misnamed(parent)
            candidates = self._files.get(_name_key(parent), [])
            if file in candidates[:-1]:  # It extends the device whose name it has taken.
                candidates = candidates[candidates.index(file) + 1 :]
            if not candidates:
                problem = f"there is no device {parent!r}.{suggestion(parent, self.names())}"
            elif candidates[0] in chain:
                cycle = " -> ".join(path.parent.name for path in (*chain, candidates[0]))
                problem = f"these devices form a cycle: {cycle}. Remove one link."
            elif len(chain) == DEEPEST_CHAIN:
                problem = (
                    f"the chain from {chain[0].parent.name} is deeper than {DEEPEST_CHAIN} files. Shorten it."
                )
            else:
                file = candidates[0]
                continue
            problems.append(f"{file}: extends: {problem}")
            return links


def _on_its_parent(name: str, links: list[Link], problems: list[str]) -> Device:
    """The built-in end of the chain counts as the device's lock remembers it, or else as it is today."""
    built_in_count = len(list(takewhile(lambda link: is_built_in(link.file), reversed(links))))
    own_links = links[: len(links) - built_in_count]
    built_in_links = links[len(own_links) :]
    inherited = _merged(Spec(), built_in_links, problems)

    todays_parent = None
    locked = None
    retired: list[str] = []
    if own_links and built_in_links:
        todays_parent = BuiltInParent.of(built_in_links[0].file.parent.name, inherited)
        retired = Retired.of(todays_parent.device, inherited).patches
        own_specs = specs_of(own_links)
        own_version = next((spec.vllm.version for spec in own_specs if spec.vllm.version), "")
        users_files = [link.file for link in own_links if not is_built_in(link.file)]
        locked = locked_parent(todays_parent, inherited, users_files, own_version, nearest_commit(own_specs))
    if locked is None:
        spec = _merged(inherited, own_links, problems, retired)
        return make_device(name, links, spec, todays_parent)

    # Problems with today's parent do not count while the device stays on the earlier one.
    todays_spec = _merged(inherited, own_links, problems=[])
    on_todays_parent = make_device(name, links, todays_spec, todays_parent)
    parent, parents_spec = locked
    spec = _merged(parents_spec, own_links, problems, parent.retired_patches)
    return replace(make_device(name, links, spec, parent), on_todays_parent=on_todays_parent)


def _merged(spec: Spec, links: Sequence[Link], problems: list[str], retired: Sequence[str] = ()) -> Spec:
    """A file may remove a `retired` patch, although there is nothing left to remove."""
    for link in reversed(links):
        for file, own in reversed(link.specs.items()):
            found: list[str] = []
            spec = merge(spec, _without_removals(own, retired), found)
            problems += first_problems(file, found)
    return spec


def _without_removals(spec: Spec, patches: Sequence[str]) -> Spec:
    ids = set(map(patch_id, patches))
    if ids.isdisjoint(map(patch_id, spec.vllm.remove_patches)):
        return spec
    removals = [entry for entry in spec.vllm.remove_patches if patch_id(entry) not in ids]
    vllm = spec.vllm.model_copy(update={"remove_patches": removals})
    return spec.model_copy(update={"vllm": vllm})


def _device_files(folder: Path) -> list[Path]:
    if not os.path.isdir(folder):
        raise UsageError(
            f"--images {folder}: there is no such folder.",
            f"Give the one that contains NAME/{FILE_NAME}, with --images or as `images` in kiln.toml.",
        )
    files = sorted(filter(os.path.lexists, (child / FILE_NAME for child in folder.iterdir())))
    if not files and os.path.lexists(folder / FILE_NAME):
        return [folder / FILE_NAME]
    return files


def _misnamed_files(folder: Path) -> Iterator[tuple[str, Path]]:
    """What was meant as a device's file, by that device's name: cpu/Device.toml, cpu/device.yaml, cpu.toml."""
    for file in (*folder.glob("*"), *folder.glob("*/*")):
        found = _SETTINGS_FILE.fullmatch(file.name.lower().strip())
        stem = _name_key(found[1] if found else file.name.removesuffix(".toml"))
        owner = file.parent
        is_toml = file.suffix.lower() == ".toml"
        is_near = found is not None and bool(difflib.get_close_matches(stem, ["device"], cutoff=0.8))
        if is_near or (is_toml and stem == _name_key(owner.name)):
            if not os.path.lexists(owner / FILE_NAME) and not os.path.isdir(file):
                yield _name_key(owner.name), file
        elif is_toml and owner == folder and not os.path.lexists(folder / file.stem / FILE_NAME):
            yield stem, file
