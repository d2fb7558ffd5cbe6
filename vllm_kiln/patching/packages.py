"""Which packages a device's image will contain, and in which release. No build is needed to tell."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from vllm_kiln.devices.values import matches_any, package_name
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.downloads.store import LockedFile
from vllm_kiln.downloads.vllm_commits import CommitWheel
from vllm_kiln.errors import KilnError
from vllm_kiln.locking.device_locks import Locker
from vllm_kiln.locking.lock_file import Lock
from vllm_kiln.locking.lock_inputs import local_files
from vllm_kiln.locking.vllm_commit import lock_commit_wheel
from vllm_kiln.patching.releases import folder_names

_CONDA_NAMES = {"torch": "pytorch"}


@dataclass(frozen=True)
class Pin:
    version: str
    file: LockedFile | None = None


class DevicePackages:
    """Packages go by their import names."""

    def __init__(self, locker: Locker, next_lock: Lock | None = None) -> None:
        """`next_lock` is one that is not written yet. It decides every package but vLLM."""
        self.locker = locker
        self.device = locker.device
        state = locker.state()
        self.state = replace(state, inputs=next_lock.inputs, lock=next_lock) if next_lock else state
        self._written = state.lock
        self._store = Packages(locker.site)
        for path in local_files(self.device):
            self._store.add(path)

    @property
    def vllm(self) -> Pin:
        vllm = self.device.spec.vllm
        version = Version(vllm.version).public
        if vllm.tree and os.path.isfile(vllm.tree.path):
            archive = Path(vllm.tree.path)
            name = "vllm.whl" if archive.suffix == ".whl" else "vllm.tar.gz"
            sha256 = self._store.add(archive)
            return Pin(version, LockedFile(name="vllm", version=version, file=name, sha256=sha256))
        if vllm.commit:
            return Pin(version, self._wheel_of_commit)
        return self._vllm_release(version)

    @cached_property
    def _wheel_of_commit(self) -> CommitWheel:
        commit = self.device.spec.vllm.commit
        file = self.state.lock.vllm if self.state.lock else None
        if isinstance(file, CommitWheel) and file.commit == commit:
            return file
        return lock_commit_wheel(commit, None, str(self.locker.platform), self._store)

    def _vllm_release(self, version: str) -> Pin:
        file = self._written.vllm if self._written else None
        # vLLM's wheels are ten times the size of its source, so one is read only if it is at hand.
        if file and file.version == version and (not file.file.endswith(".whl") or self._is_stored(file)):
            return Pin(version, file)
        return Pin(version)

    def last_fitted(self, package: str) -> Pin | None:
        """The release that the patches last had to fit. It is the lock's, even if the device file has moved on."""
        lock = self._written
        vllm = self.device.spec.vllm
        if package != "vllm":
            locked = _pin_in_lock(canonicalize_name(package), lock) if lock else None
            return locked or self.pin(package)
        if lock and lock.vllm and vllm.source in ("sdist", "wheel"):
            if isinstance(lock.vllm, CommitWheel):  # No index of releases has it.
                return Pin(lock.inputs.vllm_version, lock.vllm)
            return self._vllm_release(Version(lock.vllm.version).public)
        return self.vllm

    def pin(self, package: str) -> Pin | None:
        """The device file outranks the lock, which may be stale."""
        name = canonicalize_name(package)
        lock = self.state.lock
        if name == "vllm":
            return self.vllm
        for wheel in self.state.inputs.local_wheels:
            if wheel.name == name:
                return Pin(wheel.version, wheel)
        asked = _versions_asked(name, self.state.inputs.packages)
        locked = _pin_in_lock(name, lock) if lock else None
        if locked and (asked is None or asked.contains(locked.version, prereleases=True)):
            return locked
        for bound in asked or ():
            if bound.operator == "==" and not bound.version.endswith("*"):
                return Pin(bound.version)
        return None

    def is_known(self, package: str) -> bool:
        """Looks only where the package is likely to be: `yaml` in PyYAML, and anything in the device's own."""
        name = canonicalize_name(package)
        lock = self.state.lock
        spec = self.device.spec
        inputs = self.state.inputs
        asked = {*map(package_name, spec.python.packages), *(step.package for step in inputs.steps)}
        files = [*lock.python, *lock.steps] if lock else []
        if name in {*asked, *spec.base.requires, *(lock.base.packages if lock else ())}:
            return True
        if name in {file.name for file in files} or package in sys.stdlib_module_names:
            return True
        wheels = [*inputs.local_wheels, *(step.wheel for step in inputs.steps if step.wheel)]
        likely = [file for file in files if name in file.name or file.name in asked]
        return self._is_provided_by(package, [*wheels, *likely])

    def is_absent(self, package: str) -> bool:
        """True only where that is certain. Somebody else's base, a script or a template can bring anything."""
        spec = self.device.spec
        if spec.base.image or spec.template or spec.files or self.state.inputs.direct:
            return False
        if not all(step.package for step in spec.steps):
            return False
        if self.is_known(package):
            return False
        if matches_any(canonicalize_name(package), [*spec.python.exclude, *spec.python.forbidden]):
            return True
        lock = self._fresh_lock
        return lock is not None and not self._is_provided_by(
            package, [*lock.python, *lock.steps, *lock.conda]
        )

    @cached_property
    def _fresh_lock(self) -> Lock | None:
        """What a build would make of a stale lock. It is not written."""
        if self.state.is_fresh or not self.state.lock:
            return self.state.lock
        with suppress(KilnError):
            return self.locker.resolve(self.state)
        return None

    def _is_stored(self, file: LockedFile) -> bool:
        return self._store.path(file.sha256).exists()

    def _is_provided_by(self, package: str, files: Sequence[LockedFile]) -> bool:
        if not all(map(self._is_stored, files)):
            title = f"Look for {package} in the packages of {self.device.name}"
            with self.locker.site.progress.step(title, "download"):
                self._store.fetch(files)  # A build needs these very files.
        return any(package in folder_names(file, self._store) for file in files)


def _versions_asked(name: str, requirements: Sequence[str]) -> SpecifierSet | None:
    for requirement in map(Requirement, requirements):
        if canonicalize_name(requirement.name) == name:
            return requirement.specifier
    return None


def _pin_in_lock(name: str, lock: Lock) -> Pin | None:
    for file in (*lock.python, *lock.steps):
        if canonicalize_name(file.name) == name:
            return Pin(file.version, file)
    if name not in lock.base.packages:
        return None
    # conda's torch has the same Python files as the wheel, without a gigabyte of kernels.
    conda = (file for file in lock.conda if canonicalize_name(file.name) == _CONDA_NAMES.get(name, name))
    return Pin(lock.base.packages[name], next(conda, None))
