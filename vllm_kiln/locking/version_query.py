"""A question for the resolver, and the terms in which it is answered."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from email.message import Message
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from vllm_kiln.devices.values import matches_any
from vllm_kiln.downloads.store import LockedFile
from vllm_kiln.locking.lock_file import BaseContents, LockedDirect, LockInputs

DEVICE_KEYS = {
    "python-packages": "python.packages",
    "vllm-extras": "an extra of vLLM in python.packages",
    "device-steps": "steps",
    "project-build-packages": "a project's build-system.requires",
    "vllm-build-packages": "vllm.build_packages",
}
"""The made-up packages that stand for a device's own lists while uv resolves, and the keys of those lists."""


@dataclass(frozen=True)
class VersionQuery:
    requirements: Mapping[str, Sequence[str]]
    """Who asks -> what for. The asker's name appears in explanations."""
    inputs: LockInputs
    base: BaseContents
    released_before: date | None = None
    local_wheels: Sequence[LockedFile] = ()
    direct: Sequence[LockedDirect] = ()
    supplied: Mapping[str, str] = field(default_factory=dict)
    """Versions that steps install without their dependencies."""
    no_deps: bool = False
    pins: Sequence[str] = ()
    preferred: Mapping[str, str] = field(default_factory=dict)
    exempt_from_date: Collection[str] = ()
    """Packages that may have a release of any date."""
    settled: Mapping[str, str] = field(default_factory=dict)
    """Versions that were accepted earlier. Their date does not matter."""
    kept: Mapping[str, LockedFile] = field(default_factory=dict)
    """The files of the previous lock that fit this base, by their package."""
    read_source: Callable[[LockedFile, str], Message] | None = None
    """Gives a source archive's metadata for a Python version. Without it, only wheels are considered."""

    @property
    def own_files(self) -> dict[str, LockedFile]:
        """The files that come from no index."""
        files = [*self.local_wheels, *(direct.file for direct in self.direct)]
        return {file.name: file for file in files}

    @property
    def fixed(self) -> dict[str, str]:
        """Versions that cannot change. What they require is of no concern, such as CUDA for torch."""
        protected = {
            name: version
            for name, version in self.base.packages.items()
            if matches_any(name, self.inputs.protected) and name not in self.requirements
        }
        return protected | dict(self.supplied)

    @property
    def constraints(self) -> list[str]:
        return [*self.inputs.vllm_constraints, *self.pins]


class Waiver(NamedTuple):
    """The asker accepts any version of the package."""

    asker: str
    package: str


@dataclass(frozen=True)
class Allowances:
    """The rules that one attempt to resolve may break."""

    is_waived: Callable[[Waiver], bool]
    may_be_late: Callable[[str], bool]
    """Whether a package may have a release from after the date limit."""


@dataclass(frozen=True)
class Demand:
    """One requirement of one release."""

    asker: str
    asker_version: str
    requirement: Requirement

    @property
    def package(self) -> str:
        return canonicalize_name(self.requirement.name)

    @property
    def waiver(self) -> Waiver:
        return Waiver(self.asker, self.package)

    def accepts(self, version: str) -> bool:
        return self.requirement.specifier.contains(version, prereleases=True)
