"""Which release of a patched package a device has."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from vllm_kiln.devices.catalog import Device
from vllm_kiln.downloads.store import store_local_file
from vllm_kiln.locking.device_locks import LockState, local_files
from vllm_kiln.locking.lock_file import Lock, LockedFile

_CONDA_NAMES = {"torch": "pytorch"}


@dataclass(frozen=True)
class Pin:
    version: str
    file: LockedFile | None = None


class DevicePackages:
    def __init__(self, device: Device, state: LockState) -> None:
        self._device, self._state = device, state

    def pin(self, package: str) -> Pin | None:
        """The device file outranks the lock, which may be stale."""
        name, lock = canonicalize_name(package), self._state.lock
        if name == "vllm":
            version = Version(self._device.spec.vllm.version).public
            file = lock.vllm if lock and lock.inputs.vllm_source == "sdist" else None
            return Pin(version, file if file and file.version == version else None)
        for wheel in self._state.inputs.local_wheels:
            if wheel.name == name:
                store_local_file(self._path_of(wheel))
                return Pin(wheel.version, wheel)
        requirements = map(Requirement, self._state.inputs.packages)
        asked = next((r.specifier for r in requirements if canonicalize_name(r.name) == name), None)
        locked = _locked(name, lock) if lock else None
        if locked and (asked is None or asked.contains(locked.version, prereleases=True)):
            return locked
        exact = [s.version for s in asked or () if s.operator == "==" and not s.version.endswith("*")]
        return Pin(exact[0]) if exact else None

    def _path_of(self, wheel: LockedFile) -> Path:
        return next(path for path in local_files(self._device) if path.name == wheel.file)


def _locked(name: str, lock: Lock) -> Pin | None:
    for file in (*lock.python, *lock.steps):
        if canonicalize_name(file.name) == name:
            return Pin(file.version, file)
    if name not in lock.base.packages:
        return None
    # conda's torch holds the same Python files as the wheel, without a gigabyte of kernels.
    conda = (file for file in lock.conda if canonicalize_name(file.name) == _CONDA_NAMES.get(name, name))
    return Pin(lock.base.packages[name], next(conda, None))
