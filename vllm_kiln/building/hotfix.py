"""Put a device's new patches and packages on top of a released image, and nothing else."""

import copy
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from vllm_kiln.building.manifest import read_manifest
from vllm_kiln.devices.catalog import Device
from vllm_kiln.devices.reading import read_spec
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.containers import read_image_file
from vllm_kiln.errors import BuildError, UsageError
from vllm_kiln.locking.device_locks import Locker
from vllm_kiln.locking.lock_file import BaseContents, Lock
from vllm_kiln.planning.plan import Plan, plan_hotfix
from vllm_kiln.site.site import Site

_FULL_BUILD = "A hotfix only adds or changes patches and Python packages. Build without --from."
# These shape layers, variables or flags that a hotfix does not touch. `base` is the release's own affair.
_FIXED = ("template", "vllm", "kernels", "system", "steps", "env", "serve", "hardware")
# The last three concern only the host, and the hotfix is tested with their new values.
_FREE = (
    "vllm.patches",
    "vllm.remove_patches",
    "hardware.mounts",
    "hardware.pci_ids",
    "hardware.kubernetes_resource",
)


@dataclass(frozen=True)
class HotfixBase:
    image: Image
    document: Mapping[str, Any]
    lock: Lock
    vendor_base: BaseContents | None


def read_release(engine: Engine, image: Image) -> HotfixBase:
    read_manifest(engine, image)
    names = ("device", "lock", "installed/base")
    device, lock_text, base = (
        read_image_file(engine, image.id, f"/opt/kiln/{it}.json") or b"{}" for it in names
    )
    try:
        lock, document = Lock.model_validate_json(lock_text), json.loads(device)
    except ValidationError:
        raise UsageError(
            f"{image.reference} holds no lock that this vllm-kiln can read.",
            "Start from an image that `build` made, with that version of vllm-kiln or a newer one.",
        ) from None
    contents = lock.base.model_copy(update={"packages": json.loads(base).get("packages", {})})
    return HotfixBase(image, document, lock, contents if document["spec"]["base"]["image"] else None)


def hotfix_plan(plan: Plan, released: HotfixBase, site: Site, *, locked: bool) -> Plan:
    """With its lock. A device that differs from the release in anything else is refused."""
    name = released.image.reference
    document = copy.deepcopy(dict(plan.inputs.document))
    progress = site.progress
    own = plan.device.name, str(plan.platform)
    theirs = released.document["device"], released.image.platform
    if own != theirs:
        raise UsageError(
            f"{name} is {' for '.join(theirs)}, but this build is {' for '.join(own)}.",
            "Give the release's own --device and --platform.",
        )
    if newer := _drop_what_built_ins_gained(plan.device, document["spec"], released.document["spec"]):
        progress.note(
            f"{name} was built before vllm-kiln added {', '.join(newer)}. Only a full build has that."
        )
    if misfits := list(_misfits(released.document, document)):
        raise BuildError(f"{plan.device.name} differs from {name} in: {', '.join(misfits)}.", _FULL_BUILD)
    lock = _lock(plan.locker(site), released, locked=locked)
    if misfits := list(_lock_misfits(released.lock, lock)):
        raise BuildError(f"The lock differs from that of {name} in: {', '.join(misfits)}.", _FULL_BUILD)
    if (lock.system.files if lock.system else []) != (
        released.lock.system.files if released.lock.system else []
    ):
        progress.note(f"The hotfix keeps the system of {name}. Only a full build has the lock's own.")
    lock = lock.model_copy(update={"system": released.lock.system})
    added = tuple(file for file in lock.python if file not in released.lock.python)
    if added:
        progress.note(f"The hotfix installs {', '.join(f'{file.name} {file.version}' for file in added)}.")
    document["rehearsal"] = released.document["rehearsal"]
    document["spec"]["base"] = released.document["spec"]["base"]
    if not released.document["spec"].get("publish", {}).get("redistributable", True):
        document["spec"]["publish"]["redistributable"] = False
    return plan_hotfix(plan.inputs, lock, document, added)


def _drop_what_built_ins_gained(
    device: Device, spec: dict[str, Any], released: Mapping[str, Any]
) -> list[str]:
    """A built-in device may gain variables and scripts. That must not bar the user's hotfix."""
    built_in = [read_spec(file)[0] for file in reversed(device.chain) if file not in device.users_files]
    variables = {name: value for each in built_in for name, value in each.env.items()}
    scripts = {Path(step.script).name for each in built_in for step in each.steps if step.script}
    scripts -= {step["script"] for step in released.get("steps", ())}
    names = [
        name
        for name, it in spec["env"].items()
        if name not in released.get("env", {}) and variables.get(name) == it
    ]
    names += [step["script"] for step in spec["steps"] if step["script"] in scripts]
    spec["env"] = {name: value for name, value in spec["env"].items() if name not in names}
    spec["steps"] = [step for step in spec["steps"] if step["script"] not in scripts]
    return names


def _misfits(released: Mapping[str, Any], wanted: Mapping[str, Any]) -> Iterator[str]:
    for table in _FIXED:
        old, new = released["spec"].get(table), wanted["spec"][table]
        if isinstance(old, dict) and isinstance(new, dict):
            # A key that the release's vllm-kiln did not know is no difference; a new variable is.
            keys = old.keys() | new.keys() if table == "env" else old.keys() & new.keys()
            differing = (f"{table}.{key}" for key in sorted(keys) if old.get(key) != new.get(key))
            yield from (key for key in differing if key not in _FREE)
        elif old is not None and old != new:
            yield table
    # An image from before these keys has none of what they add.
    for key in ("model", "start_scripts"):
        if key not in released["spec"]["serve"] and wanted["spec"]["serve"][key]:
            yield f"serve.{key}"
    if released["spec"].get("labels", {}) != wanted["spec"]["labels"]:
        yield "labels"
    if released.get("files_digest") != wanted.get("files_digest"):
        yield "files, or the text of serve.start_scripts"
    for patch in released["spec"]["vllm"]["patches"]:
        if patch not in wanted["spec"]["vllm"]["patches"]:
            yield f"the patch {patch}, which it lacks"


def _lock(locker: Locker, released: HotfixBase, *, locked: bool) -> Lock:
    state = locker.state(released.vendor_base)
    if state.inputs == released.lock.inputs and not (state.is_fresh and state.lock):
        return released.lock
    if state.is_fresh:
        return (None if state.inputs.adds_nothing else state.lock) or Lock(
            inputs=state.inputs, base=released.lock.base
        )
    if locked:
        raise locker.stale_error(state)
    return locker.refresh(replace(state, lock=released.lock))


def _lock_misfits(released: Lock, wanted: Lock) -> Iterator[str]:
    parts = ("conda", "vllm", "steps", "model")
    yield from (part for part in parts if getattr(released, part) != getattr(wanted, part))
    kept = {file.name for file in wanted.python}
    yield from (f"{file.name}, which it lacks" for file in released.python if file.name not in kept)
