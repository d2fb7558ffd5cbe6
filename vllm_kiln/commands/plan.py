"""From the names and flags that a user gives to plans, and the commands that need only a plan: lock and render."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.building.preparing import check_lock, render_context, update_lock
from vllm_kiln.commands.options import LockOptions, PlanOptions, RenderOptions
from vllm_kiln.commands.workspace import AnyPath, Workspace
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.variants import as_rehearsal, with_base_image, with_vllm_source
from vllm_kiln.errors import UsageError
from vllm_kiln.locking.device_locks import Locker, LockState
from vllm_kiln.patching.ahead import check_portable
from vllm_kiln.planning.plan import Plan, plan_image
from vllm_kiln.site.site import Site


def plan_one(workspace: Workspace, device: str | Plan, options: PlanOptions) -> Plan:
    if isinstance(device, Plan):
        _refuse_contradictions(device, options, workspace.site)
        return device
    name = workspace.catalog.one(device).name
    return plan_each(workspace, [name], options)[0]


def plan_each(workspace: Workspace, selectors: Sequence[str], options: PlanOptions) -> list[Plan]:
    platform = parse_platform(options.platform)
    site = workspace.site
    upgrades_vllm = isinstance(options, LockOptions) and "vllm" in map(str.lower, options.upgrade_package)
    devices = _rehearsals(workspace, selectors) if options.rehearse else workspace.devices(selectors)
    plans = []
    for device in devices:
        if options.vllm_source:
            device = with_vllm_source(device, options.vllm_source)
        if options.base_image:
            device = with_base_image(device, options.base_image)
        device = Locker(device, platform, site).with_local_source(upgrade=upgrades_vllm)
        plans.append(plan_image(device, platform))
    for notice in dict.fromkeys(notice for plan in plans for notice in plan.inputs.notices):
        workspace.progress.note(notice)
    return plans


def _rehearsals(workspace: Workspace, selectors: Sequence[str]) -> Iterator[Device]:
    """A device that only `all` or a glob selected is taken as it is if it has no rehearsal."""
    catalog = workspace.catalog
    parts = [part.strip() for part in ",".join(selectors).split(",")]
    names = [part for part in parts if part and part.lower() != "all" and not re.search(r"[*?\[]", part)]
    named = {device.name for device in catalog.select(names)} if names else set()
    for device in workspace.devices(selectors):
        if device.name in named or (device.spec.rehearsal.stand_in and device.spec.base.image):
            yield as_rehearsal(device, catalog)
        else:
            workspace.progress.note(f"{device.name} has no rehearsal, so it is taken as it is.")
            yield device


def _refuse_contradictions(plan: Plan, options: PlanOptions, site: Site) -> None:
    contradicts = {
        "platform": options.platform and parse_platform(options.platform) != plan.platform,
        "rehearse": options.rehearse and not plan.device.rehearsal,
        "base_image": options.base_image and options.base_image != plan.base_image,
        "vllm_source": options.vllm_source and not _has_source(plan, options.vllm_source, site),
    }
    for keyword, is_contradicted in contradicts.items():
        if is_contradicted:
            raise UsageError(
                f"The plan of {plan.device.name} was made with another `{keyword}`, and a plan never changes.",
                f"Give `{keyword}` to `plan`, or give the device's name in place of the plan.",
            )


def _has_source(plan: Plan, source: str, site: Site) -> bool:
    """A plan names the local copy of a URL, so the copies are compared."""
    device = with_vllm_source(replace(plan.device, source_pin=""), source)
    device = Locker(device, plan.platform, site).with_local_source()
    return device.spec.vllm.source == plan.device.spec.vllm.source


def is_locked(locked: bool | None, device: Device, site: Site) -> bool:
    """With neither --locked nor --no-locked, a build in CI is locked, unless a flag changed its base or source."""
    if locked is not None:
        return locked
    in_ci = site.environment.get("CI", "").lower() not in ("", "0", "false", "no")
    return in_ci and not device.overridden


def lock(workspace: Workspace, device: str | Plan, options: LockOptions) -> LockState:
    plan = plan_one(workspace, device, options)
    if options.check:
        return check_lock(plan, workspace.site)
    return update_lock(
        plan,
        workspace.site,
        upgrade_all=options.upgrade,
        upgrade=options.upgrade_package,
        before_resolving=check_portable,
    )


def render(workspace: Workspace, device: str | Plan, out: AnyPath, options: RenderOptions) -> Path:
    plan = plan_one(workspace, device, options)
    folder = Path(out, plan.device.name)
    mounts = options.engine == "buildkit"
    return render_context(plan, workspace.site, folder, locked=options.locked, mounts=mounts)
