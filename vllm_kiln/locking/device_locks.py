"""Find a device's lock, tell whether it is stale, and refresh it."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name, parse_wheel_filename

from vllm_kiln import paths
from vllm_kiln.devices.catalog import Device
from vllm_kiln.errors import UsageError, suggestion
from vllm_kiln.files import file_sha256
from vllm_kiln.locking.lock_file import Lock, LockedFile, LockInputs, read_lock, write_lock
from vllm_kiln.platforms import Platform
from vllm_kiln.progress import Progress
from vllm_kiln.site.settings import Site


@dataclass(frozen=True)
class LockState:
    inputs: LockInputs
    path: Path
    """Where the lock is, or where a refreshed one goes."""
    lock: Lock | None
    """The lock that fits; failing that, the nearest one in the `extends` chain."""

    @property
    def is_fresh(self) -> bool:
        return self.lock is not None and self.lock.inputs == self.inputs

    @property
    def staleness(self) -> str:
        if self.lock is None:
            return f"{self.path} is missing"
        changed = ", ".join(self.inputs.differences(self.lock.inputs)).replace("_", " ")
        return f"{self.path} is {'stale' if self.path.exists() else 'missing'} (changed: {changed})"


def local_files(device: Device) -> list[Path]:
    return [Path(entry) for entry in device.spec.python.packages if entry.endswith(".whl")]


def lock_inputs(device: Device, platform: Platform) -> LockInputs:
    spec = device.spec
    return LockInputs(
        platform=str(platform),
        conda=sorted(spec.base.conda),
        vllm_version=spec.vllm.version,
        vllm_source=spec.vllm.source,
        build_packages=sorted(spec.vllm.build_packages),
        packages=sorted(entry for entry in spec.python.packages if not entry.endswith(".whl")),
        local_wheels=sorted(map(_local_wheel, local_files(device)), key=lambda wheel: wheel.name),
        exclude=sorted(spec.python.exclude),
        forbidden=sorted(spec.python.forbidden),
        protected=sorted(spec.python.protected),
        released_before=spec.python.released_before,
    )


def _local_wheel(path: Path) -> LockedFile:
    name, version, _, _ = parse_wheel_filename(path.name)
    return LockedFile(name=name, version=str(version), file=path.name, sha256=file_sha256(path))


def lock_state(device: Device, platform: Platform) -> LockState:
    inputs, name = lock_inputs(device, platform), f"linux-{platform.architecture}.lock"
    candidates = [file.with_name(name) for file in device.chain]
    if device.built_in and paths.INSTALLED:  # An installed copy never writes into itself.
        candidates.insert(0, paths.cache_folder("locks", device.name) / name)
    nearest = None
    for path in filter(Path.exists, candidates):
        lock = read_lock(path)
        if lock.inputs == inputs:
            return LockState(inputs, path, lock)
        nearest = nearest or lock
        if path == device.file.with_name(name):
            break  # Its own lock holds its choices, even when stale.
    return LockState(inputs, candidates[0], nearest)


def locked_by_default() -> bool:
    return os.environ.get("CI", "").lower() not in ("", "0", "false", "no")


def current_lock(device: Device, platform: Platform, site: Site, progress: Progress, *, locked: bool) -> Lock:
    state = lock_state(device, platform)
    if state.lock and state.is_fresh:
        return state.lock
    if locked:
        raise stale_lock_error(device, state)
    return refresh_lock(device, state, site, progress)


def stale_lock_error(device: Device, state: LockState) -> UsageError:
    return UsageError(
        f"The lock {state.staleness}.",
        f"Run `lock --device {device.name}` and commit the result. --locked, the default in CI, never changes a "
        "lock; --no-locked does.",
    )


def refresh_lock(
    device: Device, state: LockState, site: Site, progress: Progress, upgrade: Collection[str] = ()
) -> Lock:
    from vllm_kiln.downloads.package_sources import PackageSources
    from vllm_kiln.downloads.store import store_local_file
    from vllm_kiln.locking.resolving import Resolver

    upgraded = frozenset(map(canonicalize_name, upgrade))
    before = _locked_versions(state.lock) if state.lock else {}
    for name in sorted(upgraded - before.keys()) if before else ():
        raise UsageError(
            f"--upgrade-package: {name} is not in the lock of {device.name}.{suggestion(name, before)}"
        )
    with progress.step(f"Lock {device.name}", "lock"):
        for file in local_files(device):
            store_local_file(file)
        lock = Resolver(state.inputs, state.lock, upgraded, PackageSources(site), progress).resolve()
    if lock != state.lock:
        # An upgrade belongs to this device, not to the parent whose lock it shared.
        in_own_folder = not (device.built_in and paths.INSTALLED)
        folder = device.file.parent if in_own_folder else paths.cache_folder("locks", device.name)
        write_lock(folder / state.path.name, lock)
        progress.note(f"Wrote {folder / state.path.name}: {_changes(before, _locked_versions(lock))}")
    return lock


def _locked_versions(lock: Lock) -> dict[str, str]:
    files = (
        lock.conda_installer,
        lock.python_installer,
        *lock.vllm_build,
        *lock.conda,
        *lock.python,
        lock.vllm,
    )
    return {canonicalize_name(file.name): file.version for file in files if file}


def _changes(before: dict[str, str], after: dict[str, str]) -> str:
    changes = [f"-{name}" for name in before.keys() - after.keys()]
    for name, version in after.items():
        if before.get(name) != version:
            changes.append(f"{name} {before[name]} -> {version}" if name in before else f"+{name} {version}")
    if len(changes) > 12:
        return f"{len(changes)} packages changed"
    return ", ".join(sorted(changes)) or "no version changed"
