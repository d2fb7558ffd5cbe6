"""What each step that installs packages may trim. A parent's `[trim]` stays away from what its children add."""

from collections.abc import Collection
from typing import Any

from vllm_kiln.devices.device import Device
from vllm_kiln.devices.trimming import InheritedTrim
from vllm_kiln.downloads.store import LockedFile
from vllm_kiln.locking.lock_file import Lock

Trim = dict[str, Any]
"""The trim.json of in_image/install_packages.py."""


def trim_of_dependencies(device: Device, lock: Lock | None) -> Trim:
    """Where the lock is stacked, this step is the parent's own."""
    unstripped = set(device.unstripped)
    if lock and lock.stacking:
        return _trim(device, unstripped & set(lock.stacking.listed_below), [])
    projects = _projects(lock) if lock else set()
    if unstripped:
        unstripped |= projects
    spared = [_spared(parent, parent.added_later | projects) for parent in device.inherited_trims]
    return _trim(device, unstripped, spared)


def trim_of_added(device: Device, packages: set[str], lock: Lock) -> Trim:
    """Only the step's own packages are named, so that a child's names do not change it."""
    spared = []
    for parent in device.inherited_trims:
        if packages.isdisjoint(parent.listed):
            spared.append(_spared(parent, packages))
        elif named := packages & (parent.added_later | _projects(lock)):
            spared.append(_spared(parent, named))
    return _trim(device, packages if device.unstripped else (), spared)


def trim_of_restored(device: Device, packages: set[str]) -> Trim:
    spared = [_spared(parent, packages & parent.added_later) for parent in device.inherited_trims]
    return _trim(device, packages, spared)


def to_restore(device: Device, lock: Lock) -> list[LockedFile]:
    """The packages of the parent's own step that a child names too. They are installed again, whole."""
    if not lock.stacking:
        return []
    named = {name for parent in device.inherited_trims for name in parent.added_later} - _projects(lock)
    return [file for file in lock.python_layers[0] if file.name in named]


def _projects(lock: Lock) -> set[str]:
    """Only the lock knows the name of a project that a device gives by its place."""
    return {project.file.name for project in lock.direct}


def _spared(parent: InheritedTrim, packages: Collection[str]) -> dict[str, Any]:
    return {"packages": sorted(packages), "drop": parent.drop, "skip_bytecode": parent.skip_bytecode}


def _trim(device: Device, unstripped: Collection[str], spared: list[dict[str, Any]]) -> Trim:
    trim = device.spec.trim
    return {
        **trim.model_dump(),
        "unstripped": sorted(unstripped) if trim.strip_symbols else [],
        "spared": spared,
    }
