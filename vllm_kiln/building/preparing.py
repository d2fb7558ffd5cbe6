"""From a device's files to all that a build starts with: its base, its lock, and its final plan."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.building.bases import ProbedBase, base_to_lock_against, is_at_hand, probed_base, system_of
from vllm_kiln.building.downloads import standalone_context
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.connecting import connect
from vllm_kiln.errors import UnavailableError
from vllm_kiln.locking.device_locks import Locker, LockState, system_inputs
from vllm_kiln.locking.lock_file import Lock
from vllm_kiln.locking.pins import pinned_base
from vllm_kiln.planning.context import write_context
from vllm_kiln.planning.input_hash import input_hash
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
        return input_hash(
            self.draft.inputs, self.lock.inputs, self.lock, self.base.identity if self.base else ""
        )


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
    base = probed_base(engine, draft, builder, locked=locked, no_cache=no_cache) if draft.base_image else None
    lock = lock or draft.locker(engine.site).current(base.contents if base else None, locked=locked)
    return Resolved(draft, base, lock)


def prepare(
    engine: Engine, resolved: Resolved, *, locked: bool, no_cache: bool = False, may_renew: bool = True
) -> Prepared:
    """Get the OS image and the system packages, and make the plan."""
    inputs = resolved.draft.inputs
    base = resolved.base
    system = system_of(engine, inputs, base)
    lock, root, followed = system.prepared(
        resolved.lock, locked=locked, no_cache=no_cache, may_renew=may_renew
    )
    for file in lock.model.files if lock.model else ():
        if file.size > LAYER_LIMIT:
            engine.site.progress.note(
                f"warning: The model's {file.name} has {file.size / 1e9:.0f} GB, and a file cannot be split over "
                "layers. Some registries take no layer above 10 GB. Save the model in smaller shards."
            )
    plan = make_plan(inputs, followed, base.environment if base else None)
    return Prepared(plan, root, Resolved(resolved.draft, base, lock).input_hash)


def check_lock(plan: Plan, site: Site) -> LockState:
    """Raise if a locked build would have to change the lock. This needs no engine."""
    locker = plan.locker(site)
    state = locker.state()
    if not state.is_fresh:
        raise locker.stale_error(state)
    locker.check_extras(state)
    locker.keep_release(state, writes=False)
    return state


def update_lock(
    plan: Plan,
    site: Site,
    *,
    upgrade_all: bool,
    upgrade: Collection[str],
    before_resolving: Callable[[Locker], object],
) -> LockState:
    locker = plan.locker(site)
    state = locker.state()
    packages = set(upgrade) - {"os"}
    moves_stack = upgrade_all or bool(packages)
    has_vendors_base = plan.base_image and not (plan.inputs.stand_in or plan.inputs.team_dockerfile)
    if has_vendors_base and ("base" in packages or (upgrade_all and locker.base_pin())):
        pinned_base(connect(site), locker, upgrade=True)
        packages.discard("base")
    if not state.inputs.adds_nothing and (moves_stack or not state.is_fresh):
        before_resolving(locker)
        base = base_to_lock_against(plan, site)
        locker.refresh(locker.state(base), sorted(packages), afresh=upgrade_all)
    else:
        locker.check_extras(state)
    _lock_system(plan, site, upgrade=upgrade_all or "os" in upgrade)
    locker.keep_release(locker.state())
    return locker.state()


def _lock_system(plan: Plan, site: Site, *, upgrade: bool) -> None:
    """It needs an engine, and a vendor's base. Without them the rest of the lock is still of use."""
    locker = plan.locker(site)
    asked = system_inputs(plan.device)
    lock = locker.state().lock
    known = lock.system.for_inputs(asked) if lock and lock.system else None
    is_whole = known and known.os_packages and not asked.wanted
    if not (asked.os_image or asked.wanted) or plan.inputs.team_dockerfile or (is_whole and not upgrade):
        return
    try:
        engine = connect(site)
        if plan.base_image and not (upgrade or is_at_hand(plan, site)):
            raise UnavailableError(f"{plan.base_image} is not here.")
    except UnavailableError as error:
        if upgrade:
            raise
        site.progress.note(f"The system of {plan.device.name} was not looked at. {error.problem}")
        return
    base = probed_base(engine, plan) if plan.base_image else None
    lock = locker.current(base.contents if base else None, locked=False)
    system_of(engine, plan.inputs, base).locked(lock, upgrade=upgrade)


def render_context(plan: Plan, site: Site, folder: Path, *, locked: bool, mounts: bool) -> Path:
    """Write a context for plain `docker build`, and return its Dockerfile."""
    locker = plan.locker(site)
    state = locker.state()
    if not state.is_fresh:
        if locked or state.inputs.direct or state.inputs.model:  # Only this machine can fetch those.
            raise locker.stale_error(state)
        locker.check_indexes()
        site.progress.note(
            f"The lock {state.staleness}, so `docker build` will resolve the difference. "
            f"For a repeatable build, run `lock --device {plan.device.name}` and render again."
        )
    locker.check_extras(state)
    if source := plan.device.spec.base.dockerfile:
        site.progress.note(f"It starts from {plan.base_image}. Build {source} with that tag first.")
    write_context(standalone_context(plan, state, site, mounts=mounts), folder)
    return folder / "Dockerfile"
