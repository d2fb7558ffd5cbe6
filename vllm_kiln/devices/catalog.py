"""Find devices by name, and follow their `extends` chains."""

from __future__ import annotations

import difflib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path

from vllm_kiln._util import paths
from vllm_kiln._util.files import file_sha256
from vllm_kiln._util.platforms import Platform
from vllm_kiln._util.user_files import user_path
from vllm_kiln._util.version import with_label
from vllm_kiln.devices.locked_parents import BuiltInParent, Retired, locked_parent
from vllm_kiln.devices.reading import inconsistencies, merge, read_spec
from vllm_kiln.devices.schema import Base, Spec
from vllm_kiln.devices.secrets import stored_secrets
from vllm_kiln.devices.trimming import InheritedTrim, inherited_trims
from vllm_kiln.devices.values import package_name, patch_files, patch_id
from vllm_kiln.errors import UsageError, first_problems, suggestion
from vllm_kiln.host.hardware import Hardware
from vllm_kiln.host.machine import Machine

FILE_NAME = "device.toml"
DEEPEST_CHAIN = 16
_COMMIT_LENGTH = 40
_CPU_FLAGS = {"avx2": "avx2", "avx512": "avx512f", "amx": "avx512_bf16"}
IMAGE_NAME = re.compile(r"[a-z0-9]+([._-][a-z0-9]+)*")
_SETTINGS_FILE = re.compile(r"([^.]+)(\.(to?ml?|tmol|ya?ml|json|ini|cfg|conf|txt))*")


@dataclass(frozen=True)
class Device:
    """A device file, merged with its parents."""

    name: str
    spec: Spec
    chain: tuple[Path, ...]
    """Its own file, then each parent's."""
    own_patches: frozenset[str]
    """The patch files that its own file or any of the user's files lists. They must fit; others may be out of range."""
    overridden: bool = False
    """The command line changed its base or source, so the lock beside its file does not apply."""
    base_given: bool = False
    """The command line named its base, which is then never pinned."""
    rehearsal: bool = False
    stand_in: Device | None = None
    """What a rehearsal builds as its base."""
    unstripped: tuple[str, ...] = ()
    """The packages that were added after a parent asked for `trim.strip_symbols`. They stay as they are."""
    inherited_trims: tuple[InheritedTrim, ...] = ()
    own_keys: frozenset[str] = frozenset()
    """The keys, such as `python.packages`, that the user's files set on top of the chain's first device."""
    has_users_base: bool = False
    """One of the user's files names its base image or Dockerfile."""
    chosen_keys: frozenset[str] = frozenset()
    """The keys that the user set knowing that base: in the file that names it, in a child, or by a flag."""
    own_system: frozenset[str] = frozenset()
    """The system packages that only those files list."""
    source_pin: str = ""
    """For a vLLM that was fetched from an address: a hash of the address, `@`, and the content's pin."""
    commit_is_resolved: bool = False
    """Only then is `vllm.commit` a full id, and `vllm.version` that commit's version."""
    takes_a_wheel: bool = False
    """Its vLLM is a compiled wheel, or would be if it named no source of its own."""
    parent: BuiltInParent | None = None
    """What a user's device takes from the built-in ones, for its lock to remember."""
    on_todays_parent: Device | None = None
    """If its lock keeps it on an earlier built-in parent, this is the same device on today's parent."""
    dropped_patches: frozenset[str] = frozenset()
    """The ids in `vllm.remove_patches` of the user's files."""

    @property
    def notices(self) -> list[str]:
        if not (self.on_todays_parent and self.parent):
            return []
        version = self.spec.vllm.version
        newer = self.on_todays_parent.spec.vllm.version
        if version == newer:
            return []
        return [
            f"{self.name} stays on vLLM {version}, as its lock has it. The built-in {self.parent.device} is now on "
            f"{newer}. To move, run `upgrade --device {self.name}`."
        ]

    def refuse_lost_patches(self) -> None:
        """A device that stays on an earlier release may have been locked with a patch that has since been deleted."""
        if (
            not (self.on_todays_parent and self.parent)
            or self.spec.vllm.version == self.on_todays_parent.spec.vllm.version
        ):
            return
        own = set(map(patch_id, self.spec.vllm.patches))
        retired = set(map(patch_id, self.parent.retired_patches))
        lost = sorted(retired - own - self.dropped_patches)
        if lost:
            raise UsageError(
                f"{self.name} was locked with the patch {', '.join(lost)}, which vllm-kiln no longer has.",
                f"Run `upgrade --device {self.name}`. To stay on vLLM {self.spec.vllm.version} without it, write "
                f"remove_patches = {json.dumps(lost)} under [vllm] in {self.file}.",
            )

    @property
    def has_tree_on_wheel(self) -> bool:
        """Whether a source tree's Python files are put on top of the compiled wheel that the tree is based on."""
        return self.takes_a_wheel and self.spec.vllm.has_source_tree and not self.spec.compiles_kernels

    @property
    def vllm_commit(self) -> str:
        """The commit that its vLLM was fetched at. Failing that, the one that it is or is based on."""
        return self._fetched_commit or self.spec.vllm.commit

    @property
    def vllm_label(self) -> str:
        """What tells its vLLM from the release of the same version, in tags. A release has none."""
        parts = [f"g{self.vllm_commit[:9]}"] if self.vllm_commit else []
        if self.spec.vllm.has_source_tree and not self._fetched_commit:
            parts.append("tree")
        return ".".join(parts)

    @property
    def labelled_vllm(self) -> str:
        return with_label(self.spec.vllm.version, self.vllm_label)

    @property
    def _fetched_commit(self) -> str:
        pin = self.source_pin.partition("@")[2]
        return pin if len(pin) == _COMMIT_LENGTH else ""

    def leaves_open(self, key: str) -> bool:
        """The user brought a base, and the key still has a value that was chosen for another one."""
        return (self.has_users_base or self.base_given) and not self.rehearsal and key not in self.chosen_keys

    @property
    def file(self) -> Path:
        return self.chain[0]

    @property
    def file_hashes(self) -> dict[str, str]:
        """The hash of its own file and of each parent's, under names that are the same on any machine."""
        hashes = {}
        for file in self.chain:
            prefix = "built-in/" if _is_built_in(file) else ""
            hashes[f"{prefix}{file.parent.name}/{file.name}"] = file_sha256(file)
        return hashes

    @property
    def repository(self) -> str:
        return f"vllm-kiln/{self.name}{'-rehearsal' if self.rehearsal else ''}"

    @property
    def users_files(self) -> list[Path]:
        return [file for file in self.chain if not _is_built_in(file)]

    @property
    def adds_packages(self) -> bool:
        """Whether it has packages beyond those of the device that its chain starts from."""
        has_own_steps = "steps" in self.own_keys and any(step.package for step in self.spec.steps)
        return "python.packages" in self.own_keys or has_own_steps

    @property
    def runtime_patches(self) -> list[str]:
        return [entry for entry in self.spec.vllm.patches if patch_files(entry)[0].suffix == ".py"]

    @property
    def source_patches(self) -> list[str]:
        return [entry for entry in self.spec.vllm.patches if patch_files(entry)[0].suffix != ".py"]

    def base_image(self, platform: Platform) -> str:
        """The vendor's or the user's base image. It is empty if the tool makes its own base."""
        base = self.spec.base
        if platform.architecture == "arm64" and base.arm64_image:
            return base.arm64_image
        return base.image

    @property
    def built_in(self) -> bool:
        return _is_built_in(self.file)


def _is_built_in(file: Path) -> bool:
    return file.is_relative_to(paths.BUILT_IN_DEVICES)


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
        chain, problems = self._chain(self._files[_name_key(name)][0])
        name = chain[0].parent.name.lower()
        if not IMAGE_NAME.fullmatch(name) or len(name) > 64:
            problems.append(
                f"{chain[0].parent}: rename the folder: up to 64 letters and digits, joined by - or _."
            )
        if problems:
            raise UsageError("\n".join(problems))
        device = self._on_its_parent(name, chain, problems)
        for file in chain:
            secrets = stored_secrets(self._spec_in(file), device.spec.not_secret)
            problems += first_problems(file, list(secrets))
        if not problems:
            problems = first_problems(chain[0], list(inconsistencies(device.spec)))
        if problems:
            raise UsageError("\n".join(problems))
        return device

    def _spec_in(self, file: Path) -> Spec:
        """One file's own keys. `_chain` must have read the file."""
        return self._read[file][0]

    def _on_its_parent(self, name: str, chain: list[Path], problems: list[str]) -> Device:
        """The built-in end of the chain counts as the device's lock remembers it, or else as it is today."""
        # Both lists are in the order of merging: a parent comes before its child.
        built_in_files = list(takewhile(_is_built_in, reversed(chain)))
        own_files = chain[::-1][len(built_in_files) :]
        inherited = self._merged(Spec(), built_in_files, problems)

        todays_parent = None
        locked = None
        retired: list[str] = []
        if own_files and built_in_files:
            todays_parent = BuiltInParent.of(built_in_files[-1].parent.name, inherited)
            retired = Retired.of(todays_parent.device, inherited).patches
            nearest_first = own_files[::-1]
            versions = (self._spec_in(file).vllm.version for file in nearest_first)
            own_version = next(filter(None, versions), "")
            own_commit = _nearest_commit([self._spec_in(file) for file in nearest_first])
            users_files = [file for file in nearest_first if not _is_built_in(file)]
            locked = locked_parent(todays_parent, inherited, users_files, own_version, own_commit)
        if locked is None:
            spec = self._merged(inherited, own_files, problems, retired)
            return self._device(name, chain, spec, todays_parent)

        # Problems with today's parent do not count while the device stays on the earlier one.
        todays_spec = self._merged(inherited, own_files, problems=[])
        on_todays_parent = self._device(name, chain, todays_spec, todays_parent)
        parent, parents_spec = locked
        spec = self._merged(parents_spec, own_files, problems, parent.retired_patches)
        return replace(self._device(name, chain, spec, parent), on_todays_parent=on_todays_parent)

    def _merged(
        self, spec: Spec, files: Sequence[Path], problems: list[str], retired: Sequence[str] = ()
    ) -> Spec:
        """A file may remove a `retired` patch, although there is nothing left to remove."""
        for file in files:
            found: list[str] = []
            spec = merge(spec, _without_removals(self._spec_in(file), retired), found)
            problems += first_problems(file, found)
        return spec

    def _device(self, name: str, chain: list[Path], spec: Spec, parent: BuiltInParent | None) -> Device:
        specs = [self._spec_in(file) for file in chain]
        users_specs = [self._spec_in(file) for file in chain if not _is_built_in(file)]
        # The last file of the chain extends nothing, so it adds to no other device.
        adding_count = len([file for file in chain[:-1] if not _is_built_in(file)])
        adding_specs = specs[:adding_count]
        inherited_specs = specs[adding_count:]
        derived = {
            # A budget is not inherited: a child that adds packages is meant to be larger.
            "size_budget": specs[0].size_budget,
            "hardware": _with_kernels_needs(spec),
            "base": _with_nearest_origin(spec.base, specs, name),
            "vllm": spec.vllm.model_copy(update={"commit": _nearest_commit(specs)}),
        }
        return Device(
            name,
            spec.model_copy(update=derived),
            tuple(chain),
            own_patches=_patch_files_in([specs[0], *users_specs]),
            unstripped=_added_after_stripping(specs),
            inherited_trims=inherited_trims(specs),
            own_keys=frozenset(key for adding in adding_specs for key in _keys_set_by(adding)),
            has_users_base=any(map(_names_a_base, users_specs)),
            chosen_keys=frozenset(_keys_chosen_for_base(users_specs)),
            dropped_patches=_removed_patches(users_specs),
            own_system=frozenset(_system_packages(adding_specs) - _system_packages(inherited_specs)),
            takes_a_wheel=_nearest_kind_of_source(specs) == "wheel",
            parent=parent,
        )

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

    def _chain(self, file: Path) -> tuple[list[Path], list[str]]:
        chain = []
        problems = []
        while True:
            chain.append(file)
            if file not in self._read:
                self._read[file] = read_spec(file)
            spec, found = self._read[file]
            problems += found
            if not spec.extends:
                return chain, problems
            self._refuse_misnamed(spec.extends)
            candidates = self._files.get(_name_key(spec.extends), [])
            if file in candidates[:-1]:  # It extends the device whose name it has taken.
                candidates = candidates[candidates.index(file) + 1 :]
            if not candidates:
                problem = f"there is no device {spec.extends!r}.{suggestion(spec.extends, self.names())}"
            elif candidates[0] in chain:
                cycle = " -> ".join(link.parent.name for link in (*chain, candidates[0]))
                problem = f"these devices form a cycle: {cycle}. Remove one link."
            elif len(chain) == DEEPEST_CHAIN:
                problem = (
                    f"the chain from {chain[0].parent.name} is deeper than {DEEPEST_CHAIN} files. Shorten it."
                )
            else:
                file = candidates[0]
                continue
            return chain, [*problems, f"{file}: extends: {problem}"]


def _without_removals(spec: Spec, patches: Sequence[str]) -> Spec:
    ids = set(map(patch_id, patches))
    if ids.isdisjoint(map(patch_id, spec.vllm.remove_patches)):
        return spec
    removals = [entry for entry in spec.vllm.remove_patches if patch_id(entry) not in ids]
    vllm = spec.vllm.model_copy(update={"remove_patches": removals})
    return spec.model_copy(update={"vllm": vllm})


def _nearest_commit(specs: Sequence[Spec]) -> str:
    """A file that names a release leaves its parent's commit."""
    return next((spec.vllm.commit for spec in specs if spec.vllm.commit or spec.vllm.version), "")


def _nearest_kind_of_source(specs: Sequence[Spec]) -> str:
    written = [spec.vllm.source for spec in specs if "source" in spec.vllm.model_fields_set]
    return next((source for source in written if isinstance(source, str)), "")


def _patch_files_in(specs: Sequence[Spec]) -> frozenset[str]:
    """A file is listed by its absolute path, and a built-in patch by its id."""
    entries = [entry for spec in specs for entry in spec.vllm.patches]
    return frozenset(entry for entry in entries if Path(entry).is_absolute())


def _removed_patches(specs: Sequence[Spec]) -> frozenset[str]:
    return frozenset(patch_id(entry) for spec in specs for entry in spec.vllm.remove_patches)


def _added_after_stripping(specs: Sequence[Spec]) -> tuple[str, ...]:
    """The packages of the files that extend the nearest one with `trim.strip_symbols`."""
    children = takewhile(lambda spec: not spec.trim.strip_symbols, specs)
    return tuple(package_name(entry) for child in children for entry in child.python.packages)


def _keys_set_by(spec: Spec) -> Iterator[str]:
    for name in spec.model_fields_set:
        yield name
        table = getattr(spec, name)
        for key in getattr(table, "model_fields_set", ()):
            yield f"{name}.{key}"


def _names_a_base(spec: Spec) -> bool:
    return bool(spec.base.image or spec.base.arm64_image or spec.base.dockerfile)


def _keys_chosen_for_base(users_specs: Sequence[Spec]) -> Iterator[str]:
    """A parent of the file that names the base was written for another base."""
    for spec in users_specs:
        yield from _keys_set_by(spec)
        if _names_a_base(spec):
            return


def _system_packages(specs: Sequence[Spec]) -> set[str]:
    names: set[str] = set()
    for spec in specs:
        names.update(spec.system.packages, spec.system.apt, spec.system.dnf)
    return names


def _with_nearest_origin(base: Base, specs: Sequence[Spec], name: str) -> Base:
    """Once it is built, a Dockerfile's image is a base like any vendor's."""
    origins = [spec.base for spec in specs if spec.base.image or spec.base.dockerfile]
    if origins and origins[0].dockerfile:
        return base.model_copy(update={"image": f"vllm-kiln/base:{name}", "arm64_image": ""})
    return base.model_copy(update={"dockerfile": ""})


def _with_kernels_needs(spec: Spec) -> Hardware:
    """The host needs the least of the instruction sets that the kernels are compiled for."""
    least = [flag for name, flag in _CPU_FLAGS.items() if name in spec.kernels.instruction_sets][:1]
    flags = list(dict.fromkeys([*least, *spec.hardware.cpu_flags]))
    return spec.hardware.model_copy(update={"cpu_flags": flags})


def _device_files(folder: Path) -> list[Path]:
    if not os.path.isdir(folder):
        raise UsageError(
            f"--images {folder}: there is no such folder.",
            f"Give the one that holds NAME/{FILE_NAME}, with --images or as `images` in kiln.toml.",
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
