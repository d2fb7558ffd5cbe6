"""Find a device's lock, tell whether it is stale, and refresh it."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.utils import canonicalize_name, parse_wheel_filename

from vllm_kiln import paths
from vllm_kiln.devices.catalog import Device
from vllm_kiln.devices.overrides import with_keys
from vllm_kiln.devices.schema import Step, VllmTree
from vllm_kiln.downloads.vllm_sources import fetch_tree
from vllm_kiln.errors import UsageError, suggestion
from vllm_kiln.files import file_sha256, value_sha256
from vllm_kiln.locking.extras import warn_of_unknown_extras
from vllm_kiln.locking.lock_file import (
    BaseContents,
    Lock,
    LockedFile,
    LockInputs,
    StepInput,
    read_lock,
    write_lock,
)
from vllm_kiln.locking.requirements_files import Requirements
from vllm_kiln.locking.vllm_requirements import vllm_requirements
from vllm_kiln.platforms import Platform, parse_platform
from vllm_kiln.progress import Progress
from vllm_kiln.site.settings import Site


@dataclass(frozen=True)
class LockState:
    inputs: LockInputs
    path: Path
    """Where the lock is, or where a refreshed one goes."""
    lock: Lock | None
    """The lock that fits; failing that, the nearest one in the `extends` chain."""
    vendor_base: BaseContents | None = None

    @property
    def is_fresh(self) -> bool:
        if self.inputs.adds_nothing:
            return True
        fits = self.lock is not None and (self.vendor_base is None or self.lock.fits(self.vendor_base))
        return fits and self.lock is not None and self.lock.inputs == self.inputs

    @property
    def staleness(self) -> str:
        if self.lock is None:
            return f"{self.path} is missing"
        changed = ", ".join(self.inputs.differences(self.lock.inputs)).replace("_", " ") or "the base"
        return f"{self.path} is {'stale' if self.path.exists() else 'missing'} (changed: {changed})"


def local_files(device: Device) -> list[Path]:
    return _wheels([*device.spec.python.packages, *(step.package for step in device.spec.steps)])


def _wheels(entries: Sequence[str]) -> list[Path]:
    return [Path(entry) for entry in entries if entry.endswith(".whl")]


def _step_input(number: int, step: Step) -> StepInput:
    if step.package.endswith(".whl"):
        return StepInput(number=number, wheel=_local_wheel(Path(step.package)), no_deps=step.no_deps)
    return StepInput(number=number, requirement=step.package, no_deps=step.no_deps)


def lock_inputs(device: Device, platform: Platform) -> LockInputs:
    spec, source = device.spec, device.spec.vllm.source
    tree = Path(source.path) if not isinstance(source, str) and source.path else None
    builds_vllm = source == "sdist" or (tree is not None and tree.suffix != ".whl")
    steps = [_step_input(number, step) for number, step in enumerate(spec.steps, 1) if not step.script]
    may_build = builds_vllm or any(not step.wheel for step in steps)
    needs = vllm_requirements(tree, str(tree)) if tree else Requirements()
    return LockInputs(
        platform=str(platform),
        conda=[] if spec.base.image else sorted(spec.base.conda),
        vllm_version=spec.vllm.version,
        vllm_source=source if isinstance(source, str) else "tree",
        vllm_pin=device.source_pin,
        vllm_requirements=needs.wanted,
        vllm_constraints=needs.constraints,
        build_packages=sorted(spec.vllm.build_packages) if may_build else [],
        packages=sorted(entry for entry in spec.python.packages if not entry.endswith(".whl")),
        local_wheels=sorted(map(_local_wheel, _wheels(spec.python.packages)), key=lambda wheel: wheel.name),
        steps=steps,
        conflicts=sorted(spec.python.conflicts),
        exclude=sorted(spec.python.exclude),
        forbidden=sorted(spec.python.forbidden),
        protected=sorted(spec.python.protected),
        released_before=spec.python.released_before,
    )


def _local_wheel(path: Path) -> LockedFile:
    name, version, _, _ = parse_wheel_filename(path.name)
    return LockedFile(name=name, version=str(version), file=path.name, sha256=file_sha256(path))


def lock_paths(device: Device, platform: Platform) -> list[Path]:
    """Where its lock may be, the place to write one first."""
    name = f"{'rehearsal-' if device.rehearsal else ''}linux-{platform.architecture}.lock"
    candidates = [file.with_name(name) for file in device.chain]
    # An installed copy never writes into itself, and a choice made for one run changes no committed lock.
    if device.overridden or (device.built_in and paths.INSTALLED):
        candidates.insert(0, paths.cache_folder("locks", value_sha256(str(device.file))[:12]) / name)
    return candidates


def lock_state(device: Device, platform: Platform, vendor_base: BaseContents | None = None) -> LockState:
    inputs, candidates = lock_inputs(device, platform), lock_paths(device, platform)
    nearest = None
    for path in [] if inputs.adds_nothing else filter(Path.exists, candidates):
        state = LockState(inputs, path, read_lock(path), vendor_base)
        if state.is_fresh:
            return state
        nearest = nearest or state.lock
        if path.parent == device.file.parent:
            break  # Its own lock holds its choices, even when stale.
    return LockState(inputs, candidates[0], nearest, vendor_base)


def with_local_source(
    device: Device, platform: Platform, site: Site, progress: Progress, *, upgrade: bool = False
) -> Device:
    """Replace a vLLM that is named by an address with its local copy, at the pin that a lock holds for it."""
    tree = device.spec.vllm.tree
    if tree is None or tree.path:
        return device
    origin = f"{value_sha256([tree.url, tree.git, tree.ref])[:12]}@"
    # An address on the command line means what is there now.
    locks = [] if upgrade or device.overridden else filter(Path.exists, lock_paths(device, platform))
    pins = (read_lock(path).inputs.vllm_pin for path in locks)
    pinned = next((pin.removeprefix(origin) for pin in pins if pin.startswith(origin)), "")
    path, pin = fetch_tree(tree, pinned, site, progress)
    return replace(with_keys(device, "vllm", source=VllmTree(path=str(path))), source_pin=origin + pin)


def locked_by_default() -> bool:
    return os.environ.get("CI", "").lower() not in ("", "0", "false", "no")


def current_lock(
    device: Device,
    platform: Platform,
    site: Site,
    progress: Progress,
    *,
    locked: bool,
    vendor_base: BaseContents | None = None,
) -> Lock:
    state = lock_state(device, platform, vendor_base)
    if state.inputs.adds_nothing and vendor_base:
        return Lock(inputs=state.inputs, base=vendor_base)
    if state.lock and state.is_fresh:
        warn_of_unknown_extras(state.lock, site, progress)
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
    for name in sorted(upgraded - {"vllm", *before}) if before else ():
        raise UsageError(
            f"--upgrade-package: {name} is not in the lock of {device.name}.{suggestion(name, before)}"
        )
    with progress.step(f"Lock {device.name}", "lock"):
        for file in local_files(device):
            store_local_file(file)
        lock = Resolver(
            state.inputs, state.lock, upgraded, PackageSources(site), progress, state.vendor_base
        ).resolve()
    if lock != state.lock:
        # An upgrade belongs to this device, not to the parent whose lock it shared.
        path = lock_paths(device, parse_platform(state.inputs.platform))[0]
        write_lock(path, lock)
        progress.note(f"Wrote {path}: {_changes(before, _locked_versions(lock))}")
    warn_of_unknown_extras(lock, site, progress)
    return lock


def _locked_versions(lock: Lock) -> dict[str, str]:
    files = (
        lock.conda_installer,
        lock.python_installer,
        *lock.vllm_build,
        *lock.conda,
        *lock.python,
        lock.vllm,
        *lock.steps,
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
