"""The lock's format: one JSON file per device and platform, with no addresses in it."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Annotated, Literal

from packaging.utils import canonicalize_name
from packaging.version import Version
from pydantic import Field, TypeAdapter, ValidationError

from vllm_kiln._util.files import value_sha256
from vllm_kiln._util.tables import Frozen, first_problem
from vllm_kiln._util.user_files import read_text
from vllm_kiln.devices.locked_parents import BuiltInParent
from vllm_kiln.devices.values import matches_any, package_name
from vllm_kiln.downloads.store import LockedFile
from vllm_kiln.downloads.vllm_commits import CommitWheel
from vllm_kiln.errors import UsageError

LOCK_NAME = re.compile(r"(rehearsal-)?linux-\w+\.(lock|base\.json)")
"""The files that the tool writes beside a device file."""
_Digest = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]


class StepInput(Frozen):
    """A step that installs a requirement, a local wheel or, with neither, a source tree."""

    number: int
    requirement: str = ""
    wheel: LockedFile | None = None
    no_deps: bool = False

    @property
    def package(self) -> str:
        if self.wheel:
            return self.wheel.name
        return package_name(self.requirement) if self.requirement else ""


def step_layer(number: int) -> str:
    return f"step-{number}"


class DirectInput(Frozen):
    """A package that is named by its place."""

    origin: str
    """A hash of its address without any login, or of a local project's contents."""
    package: str = ""
    extras: list[str] = []
    marker: str = ""


class LockedDirect(Frozen):
    origin: str
    commit: Annotated[str, Field(pattern=r"^[0-9a-f]*$")] = ""
    file: LockedFile
    """Its wheel, or an archive of its source."""
    requires: list[str] = []
    build_requires: list[str] = []
    build: list[LockedFile] = []


class ModelFile(Frozen):
    name: Annotated[str, Field(pattern=r"^(\w+/)?[^./][^/]*$")]
    size: int
    sha256: str


class LockedModel(Frozen):
    model: str
    revision: str
    files: list[ModelFile]


class BasePin(Frozen):
    """The digest that somebody else's image had when a device first used it. A tag can move; this does not."""

    format: Literal[1] = 1
    image: str
    digest: _Digest | Literal[""] = ""
    """Under which a registry serves it. An image that was only loaded or built has none."""
    id: _Digest
    """The digest of its configuration, which `docker save` keeps."""

    @property
    def identity(self) -> str:
        return self.digest or self.id


class SystemFile(LockedFile):
    file: Annotated[str, Field(pattern=r"^(\w[\w.+~^%:-]*/)*\w[\w.+~^%:-]*\.(deb|rpm)$")]
    """A .deb has its path in the archive, such as `pool/main/...`."""


class SystemLayer(Frozen):
    wanted: list[str]
    packages: list[SystemFile]


class LockedSystem(Frozen):
    """The OS image and the system packages. The first two keys are its inputs; finding the rest needs an engine."""

    os_image: str = ""
    wanted: list[str] = []
    os_pin: BasePin | None = None
    os_packages: list[SystemFile] = []
    base_id: str = ""
    """The vendor's image for which `layers` were chosen."""
    layers: list[SystemLayer] = []

    def for_inputs(self, asked: LockedSystem) -> LockedSystem:
        if self.os_image != asked.os_image:
            return asked
        return self.model_copy(update={"wanted": asked.wanted})

    @property
    def pins_os(self) -> bool:
        return bool(self.os_packages or self.os_pin)

    @property
    def files(self) -> list[SystemFile]:
        return [*self.os_packages, *(file for layer in self.layers for file in layer.packages)]

    def versions(self) -> dict[str, str]:
        pin = {self.os_image: self.os_pin.identity[:19]} if self.os_pin else {}
        return pin | {f"{file.name} (system)": file.version for file in self.files}


class Stacking(Frozen):
    """How the Python packages are split, so that the layer of a parent's packages is shared with that parent."""

    listed_below: list[str] = []
    """The packages that this parent lists itself."""
    above: list[list[str]] = []
    """The packages of each further layer."""


class TreeOnWheel(Frozen):
    """How a vLLM tree goes on top of the compiled wheel that it is based on."""

    built: list[str]
    """The files and folders that the wheel's own build added to the package. They stay."""
    requirements: list[str] | None = None
    """Those of the result, if the tree changes the wheel's."""


class LockInputs(Frozen):
    """All that decides a lock. Two devices with equal inputs can share one."""

    platform: str
    conda: list[str] = []
    vllm_version: str
    vllm_source: str
    vllm_commit: str = ""
    vllm_pin: str = ""
    vllm_native_code: str = ""
    """For a tree on a wheel: a hash of what that wheel must have been compiled from, and of the requirements."""
    vllm_requirements: list[str] = []
    """Those of a tree or file. Its other contents are no concern of the lock, so it can be edited freely."""
    vllm_constraints: list[str] = []
    build_packages: list[str] = []
    packages: list[str] = []
    local_wheels: list[LockedFile] = []
    direct: list[DirectInput] = []
    vllm_extras: list[str] = []
    constraints: list[str] = []
    hashes: dict[str, list[str]] = {}
    """What a requirements file allows each package's file to be."""
    model: str = ""
    steps: list[StepInput] = []
    conflicts: list[str] = []
    exclude: list[str] = []
    forbidden: list[str] = []
    protected: list[str] = []
    released_before: date | None = None

    @property
    def adds_nothing(self) -> bool:
        added = (self.packages, self.local_wheels, self.direct, self.vllm_extras, self.model, self.steps)
        return self.vllm_source == "base" and not any(added)

    @property
    def has_tree_on_wheel(self) -> bool:
        return bool(self.vllm_native_code)

    @property
    def listed(self) -> set[str]:
        """The packages that the device names itself."""
        return {*map(package_name, self.packages), *(wheel.name for wheel in self.local_wheels)}

    def differences(self, other: LockInputs) -> list[str]:
        return [name for name in type(self).model_fields if getattr(self, name) != getattr(other, name)]


class BaseContents(Frozen):
    """What the base image already contains. Additions are resolved against it."""

    python: str
    glibc: str
    packages: dict[str, str]

    def with_packages(self, packages: dict[str, str]) -> BaseContents:
        return self.model_copy(update={"packages": packages})


class Lock(Frozen):
    """Every file that a build adds, by name, version and hash."""

    format: Literal[1] = 1
    inputs: LockInputs
    parent: BuiltInParent | None = None
    """What a user's device inherited. The device stays on it when that parent moves to another vLLM."""
    copied: bool = False
    """It is the built-in parent's lock, kept for the day when that moves. Any other of the user's locks wins."""
    released_before: date | None = None
    date_exceptions: dict[str, str] = {}
    """The Python packages that are not known to be older than that, each with its date or "undated"."""
    torch_asked: str = ""
    """The PyTorch that the vLLM release asks for. `base` has the one that the conda channel could give."""
    base: BaseContents
    """Of somebody else's base, only the packages that the additions rely on."""
    conda_installer: LockedFile | None = None
    conda: list[LockedFile] = []
    """In the order of installation."""
    python_installer: LockedFile | None = None
    python: list[LockedFile] = []
    stacking: Stacking | None = None
    direct: list[LockedDirect] = []
    """Where those of `python` come from that no index has."""
    model: LockedModel | None = None
    vllm_build: list[LockedFile] = []
    vllm: CommitWheel | LockedFile | None = None
    vllm_tree: TreeOnWheel | None = None
    vllm_as_source: list[str] | None = None
    """For a release that has no source archive: its wheel's Python code is built with these requirements."""
    steps: list[LockedFile] = []
    """One for each step that names a package, in order."""
    system: LockedSystem | None = None
    """The first release's locks have none."""

    def step_files(self) -> list[tuple[StepInput, LockedFile | None]]:
        files = iter(self.steps)
        return [(step, next(files, None) if step.package else None) for step in self.inputs.steps]

    @property
    def python_layers(self) -> list[list[LockedFile]]:
        above = self.stacking.above if self.stacking else []
        upper_names = {name for names in above for name in names}
        layers = [[file for file in self.python if file.name not in upper_names]]
        for names in above:
            layers.append([file for file in self.python if file.name in names])
        return layers

    @property
    def python_files(self) -> list[LockedFile]:
        tools = (file for direct in self.direct for file in direct.build)
        files = (self.python_installer, *self.vllm_build, *tools, *self.python, self.vllm, *self.steps)
        return [file for file in files if file]

    @property
    def index_files(self) -> list[LockedFile]:
        """The Python files that come from an index, and not from a path or an address that the device names."""
        own = {*self.inputs.local_wheels, *(step.wheel for step in self.inputs.steps)}
        own.update(direct.file for direct in self.direct)
        if isinstance(self.vllm, CommitWheel):
            own.add(self.vllm)
        return [file for file in dict.fromkeys(self.python_files) if file not in own]

    @property
    def torch(self) -> dict[str, str] | None:
        if not self.torch_asked:
            return None
        return {"asked": self.torch_asked, "installed": self.base.packages.get("torch", "")}

    def versions(self) -> dict[str, str]:
        installers = (self.conda_installer, self.python_installer)
        files = (*installers, *self.vllm_build, *self.conda, *self.python, self.vllm, *self.steps)
        versions: dict[str, str] = {canonicalize_name(file.name): file.version for file in files if file}
        if self.model:
            versions["model"] = self.model.revision.removeprefix("sha256:")[:12]
        return versions

    def fits(self, base: BaseContents) -> bool:
        if base.python.split(".")[:2] != self.base.python.split(".")[:2]:
            return False
        # A lock made from declared facts knows no local label, such as +cpu.
        public = {(name, version.partition("+")[0]) for name, version in base.packages.items()}
        relied_on = self.base.packages.items() <= base.packages.items() | public
        replaced = (file.name for file in (*self.python, *self.steps) if file.name in base.packages)
        replaces_protected = any(matches_any(name, self.inputs.protected) for name in replaced)
        return relied_on and not replaces_protected and Version(base.glibc) >= Version(self.base.glibc)

    @property
    def digest(self) -> str:
        return f"sha256:{value_sha256(self.model_dump(mode='json', exclude_defaults=True))}"


def read_lock(path: Path) -> Lock:
    try:
        return Lock.model_validate_json(read_text(path))
    except ValidationError as error:
        if any(problem["loc"] == ("format",) for problem in error.errors()):
            raise UsageError(f"{path} was written by a newer vllm-kiln.", "Upgrade vllm-kiln.") from None
        raise UsageError(
            f"{path} is not a valid lock: {first_problem(error)}.",
            "Restore it from version control, or delete it to resolve every package again.",
        ) from None


def lock_text(lock: Lock) -> str:
    """One line per file, so that a diff reads as a list of changed packages."""
    document = {"format": lock.format, **lock.model_dump(mode="json", exclude_defaults=True)}
    text = json.dumps(document, indent=2)
    return re.sub(r'\{\s+"name":[^{}]*\}', lambda entry: json.dumps(json.loads(entry[0])), text) + "\n"


def read_pins(path: Path) -> list[BasePin]:
    """The file has one pin, or a list of them for a Dockerfile with several images."""
    try:
        pins: BasePin | list[BasePin] = TypeAdapter(BasePin | list[BasePin]).validate_json(read_text(path))
    except ValidationError:
        raise UsageError(
            f"{path} is damaged, or was written by a newer vllm-kiln.",
            "Restore it from version control, or delete it to pin the base again.",
        ) from None
    return pins if isinstance(pins, list) else [pins]


def pins_text(pins: Sequence[BasePin]) -> str:
    documents = [pin.model_dump(mode="json") for pin in pins]
    return json.dumps(documents[0] if len(documents) == 1 else documents, indent=2) + "\n"
