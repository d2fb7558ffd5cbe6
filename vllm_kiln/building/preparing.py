"""From a device's files to all that a build starts with: its base, its lock, and its final plan."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_kiln.building.bases import DeviceBase, ProbedBase, system_of
from vllm_kiln.building.downloads import standalone_context
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.locking.device_locks import Locker, LockState
from vllm_kiln.locking.lock_file import Lock
from vllm_kiln.locking.resolve import Upgrade, check_locked, must_be_pinned, resolve, unpinned_parts
from vllm_kiln.locking.system import note_unlockable_packages
from vllm_kiln.planning.context import write_context
from vllm_kiln.planning.input_hash import input_hash
from vllm_kiln.planning.lock_request import lock_request
from vllm_kiln.planning.model_steps import LAYER_LIMIT
from vllm_kiln.planning.plan import Plan, make_plan
from vllm_kiln.site.site import Site


@dataclass(frozen=True)
class Resolved:
    """A device with its base and its lock."""

    draft: Plan
    base: ProbedBase | None
    lock: Lock

    @property
    def input_hash(self) -> str:
        base = self.base.identity if self.base else ""
        return input_hash(self.draft.inputs, self.lock.inputs, self.lock, base)


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    root: Image
    """The image to build on."""
    input_hash: str


def resolve_for_build(
    engine: Engine,
    draft: Plan,
    *,
    locked: bool,
    builder: str = "auto",
    no_cache: bool = False,
    lock: Lock | None = None,
) -> Resolved:
    """A `lock` takes the place of the device's own."""
    base = DeviceBase(draft, engine.site, engine, builder, locked, no_cache)
    if lock is None:
        request = lock_request(draft.inputs, engine.site)
        resolve(request, base, locked=locked)
        lock = request.locker.current(base.contents(), locked=locked)
    return Resolved(draft, base.probed, lock)


def prepare(
    engine: Engine, resolved: Resolved, *, locked: bool, no_cache: bool = False, may_renew: bool = True
) -> Prepared:
    """Get the OS image and the system packages, and make the plan."""
    inputs = resolved.draft.inputs
    base = resolved.base
    system = system_of(engine, inputs, base)
    ready = system.prepare(resolved.lock, locked=locked, no_cache=no_cache, may_renew=may_renew)
    _warn_of_large_model_files(ready.lock, engine.site)
    plan = make_plan(inputs, ready.followed, base.environment if base else None)
    return Prepared(plan, ready.root, Resolved(resolved.draft, base, ready.lock).input_hash)


def check_pins(plan: Plan, site: Site) -> None:
    """Raise if the lock is stale, or an image or a system package is not pinned. This needs no engine."""
    check_locked(lock_request(plan.inputs, site))


def check_lock(plan: Plan, site: Site) -> LockState:
    """Raise if a locked build would have to change the lock. This needs no engine."""
    check_pins(plan, site)
    return _finish_lock(plan, site, writes=False)


def update_lock(
    plan: Plan,
    site: Site,
    *,
    upgrade_all: bool,
    upgrade: Collection[str],
    before_resolving: Callable[[Locker], object],
) -> LockState:
    resolve(
        lock_request(plan.inputs, site),
        DeviceBase(plan, site),
        upgrade=Upgrade(upgrade_all, frozenset(upgrade)),
        before_resolving=before_resolving,
    )
    return _finish_lock(plan, site, writes=True)


def render_context(plan: Plan, site: Site, folder: Path, *, locked: bool, mounts: bool) -> Path:
    """Write a context for plain `docker build`, and return its Dockerfile."""
    locker = plan.locker(site)
    state = locker.state()
    if locked:
        check_pins(plan, site)
    if not state.is_fresh:
        _allow_stale_render(locker, state)
    locker.check_extras(state)
    _note_what_docker_build_chooses(plan, site)
    write_context(standalone_context(plan, state, site, mounts=mounts), folder)
    return folder / "Dockerfile"


def _finish_lock(plan: Plan, site: Site, *, writes: bool) -> LockState:
    request = lock_request(plan.inputs, site)
    locker = request.locker
    state = locker.state()
    locker.check_extras(state)
    locker.keep_release(state, writes=writes)
    note_unlockable_packages(locker, request.system_packages)
    unpinned = unpinned_parts(request) if must_be_pinned(locker) else []
    return replace(locker.state(), unpinned=tuple(unpinned))


def _allow_stale_render(locker: Locker, state: LockState) -> None:
    inputs = state.inputs
    # Only this machine can fetch or check those.
    if inputs.direct or inputs.model or inputs.vllm_commit or inputs.has_tree_on_wheel:
        raise locker.stale_error(state)
    locker.check_indexes()
    locker.site.progress.note(
        f"The lock {state.staleness}, so `docker build` will resolve the difference. "
        f"For a repeatable build, run `lock --device {locker.device.name}` and render again."
    )


def _note_what_docker_build_chooses(plan: Plan, site: Site) -> None:
    request = lock_request(plan.inputs, site)
    note = site.progress.note
    if source := plan.device.spec.base.dockerfile:
        note(f"It starts from {plan.base_image}. Build {source} with that tag first.")
    if request.pins.missing():
        parts = " or ".join(unpinned_parts(request))
        note(
            f"The lock does not pin {parts}. To pin, run `lock --device {plan.device.name}` and render again."
        )
    for pin in request.pins.stored().values():
        if not pin.digest:
            note(f"No registry has {pin.image}, so `docker build` cannot check that it is {pin.id}.")
    if plan.device.spec.system.by_manager:
        note("`docker build` installs today's versions of the system packages, and not the locked ones.")


def _warn_of_large_model_files(lock: Lock, site: Site) -> None:
    if lock.model is None:
        return
    for file in lock.model.files:
        if file.size > LAYER_LIMIT:
            site.progress.note(
                f"warning: The model's {file.name} has {file.size / 1e9:.0f} GB, and a file cannot be split over "
                "layers. Some registries take no layer above 10 GB. Save the model in smaller shards."
            )
