"""Put a device's new patches and packages on top of a released image, and nothing else."""

import copy
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from vllm_kiln.building.manifest import DEVICE_FILE, LOCK_FILE, read_manifest
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.locked_parents import Retired
from vllm_kiln.devices.reading import read_spec
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.containers import read_image_file
from vllm_kiln.errors import BuildError, UsageError, first_few
from vllm_kiln.locking.device_locks import Locker, system_inputs
from vllm_kiln.locking.lock_file import BaseContents, Lock, LockedSystem
from vllm_kiln.planning.input_digests import VLLM_TREE, fixed_inputs
from vllm_kiln.planning.plan import Plan, plan_hotfix
from vllm_kiln.site.site import Site

_DIGESTS = "input_digests"
_BASE_GIVEN = "base_given"
_FULL_BUILD = "A hotfix only adds or changes patches and Python packages. Build without --from."
# These shape layers, variables or flags that a hotfix does not touch. The base is always the release's.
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

    def read(path: str) -> bytes:
        return read_image_file(engine, image.id, path) or b"{}"

    document = json.loads(read(DEVICE_FILE))
    try:
        lock = Lock.model_validate_json(read(LOCK_FILE))
    except ValidationError:
        raise UsageError(
            f"{image.reference} contains no lock that this vllm-kiln can read.",
            "Start from an image that `build` made, with that version of vllm-kiln or a newer one.",
        ) from None
    if not document["spec"]["base"]["image"]:
        return HotfixBase(image, document, lock, None)
    packages = json.loads(read("/opt/kiln/installed/base.json")).get("packages", {})
    return HotfixBase(image, document, lock, lock.base.model_copy(update={"packages": packages}))


def hotfix_plan(plan: Plan, released: HotfixBase, site: Site, *, locked: bool) -> Plan:
    """The plan has its lock. A device that differs from the release in anything else is refused."""
    name = released.image.reference
    _refuse_other_device(plan, released)
    _compare_base_names(plan, released, site)
    document = copy.deepcopy(dict(plan.inputs.document))
    gained = _drop_what_built_ins_gained(plan.device, document["spec"], released.document["spec"])
    if gained:
        site.progress.note(
            f"{name} was built before vllm-kiln added {', '.join(gained)}. Only a full build has that."
        )
    kept = _keep_what_built_ins_lost(plan.device, document, released.document)
    if kept:
        site.progress.note(f"{name} keeps {', '.join(kept)}, which a full build no longer has.")
    misfits = list(_misfits(released.document, document))
    if misfits:
        raise BuildError(f"{plan.device.name} differs from {name} in: {', '.join(misfits)}.", _FULL_BUILD)
    _compare_fixed_inputs(plan, released, site)
    locker = plan.locker(site)
    _refuse_moved_base(locker, released)
    _refuse_moved_system(locker, released)
    lock = _lock(locker, released, locked=locked)
    misfits = list(_lock_misfits(released.lock, lock))
    if misfits:
        raise BuildError(f"The lock differs from that of {name} in: {', '.join(misfits)}.", _FULL_BUILD)
    lock = lock.model_copy(update={"system": released.lock.system})
    added = tuple(file for file in lock.python if file not in released.lock.python)
    if added:
        versions = ", ".join(f"{file.name} {file.version}" for file in added)
        site.progress.note(f"The hotfix installs {versions}.")
    _keep_facts_of_release(document, released.document)
    return plan_hotfix(plan.inputs, lock, document, added)


def _refuse_other_device(plan: Plan, released: HotfixBase) -> None:
    wanted = f"{plan.device.name} for {plan.platform}"
    found = f"{released.document['device']} for {released.image.platform}"
    if wanted != found:
        raise UsageError(
            f"{released.image.reference} is {found}, but this build is {wanted}.",
            "Give the release's own --device and --platform.",
        )


def _keep_facts_of_release(document: dict[str, Any], released: Mapping[str, Any]) -> None:
    """The hotfix must describe the layers that it has, and not those that a full build would make."""
    document["rehearsal"] = released["rehearsal"]
    document["spec"]["base"] = released["spec"]["base"]
    document["spec"]["python"]["setup_scripts"] = released["spec"]["python"].get("setup_scripts", [])
    if not released["spec"].get("publish", {}).get("redistributable", True):
        document["spec"]["publish"]["redistributable"] = False
    for key in (_DIGESTS, _BASE_GIVEN):
        document.pop(key, None)
        if key in released:
            document[key] = released[key]


def _compare_base_names(plan: Plan, released: HotfixBase, site: Site) -> None:
    """A hotfix keeps the release's base, so another one that the user names is refused."""
    device = plan.device
    # A stand-in or --base-image took the place of the device's base, so the release says nothing about that.
    is_replaced = released.document["rehearsal"] or released.document.get(_BASE_GIVEN)
    if is_replaced and not device.base_given:
        return
    built_on = _base_name(released.document, plan)
    wanted = _base_name(plan.inputs.document, plan)
    if built_on in ("", wanted):
        return
    problem = f"{released.image.reference} is built on {built_on}, and {device.name} now names {wanted}."
    users_bases = [read_spec(file)[0].base for file in device.users_files]
    names_an_os = any("os_image" in base.model_fields_set for base in users_bases)
    is_users = device.has_users_base or (names_an_os and not plan.base_image)
    # A release with no digests is too old to say whether --base-image was given.
    if device.base_given or (is_users and _DIGESTS in released.document):
        raise BuildError(problem, _FULL_BUILD)
    site.progress.note(f"{problem} Only a full build has that.")


def _base_name(document: Mapping[str, Any], plan: Plan) -> str:
    base = document["spec"]["base"]
    for_arm64 = base.get("arm64_image") if plan.platform.architecture == "arm64" else ""
    return str(for_arm64 or base["image"] or base.get("os_image", ""))


def _compare_fixed_inputs(plan: Plan, released: HotfixBase, site: Site) -> None:
    """The user's own edits are refused. What a newer tool changed in a built-in device must not bar a hotfix."""
    name = released.image.reference
    recorded = released.document.get(_DIGESTS)
    fixed = list(fixed_inputs(plan.inputs))
    if recorded is None:
        _refuse_unknown_contents(plan, released, [entry.name for entry in fixed if entry.is_users])
        return
    changed = [entry for entry in fixed if recorded.get(entry.name) != entry.digest]
    edited = [entry.name for entry in changed if entry.is_users]
    # A step that is gone shows in the device's keys. A Dockerfile that is gone does not.
    edited += sorted(recorded.keys() - {entry.name for entry in fixed})
    if edited:
        raise BuildError(f"{plan.device.name} differs from {name} in: {', '.join(edited)}.", _FULL_BUILD)
    if changed:
        names = ", ".join(entry.name for entry in changed)
        site.progress.note(f"{name} was built before vllm-kiln changed {names}. Only a full build has that.")


def _refuse_unknown_contents(plan: Plan, released: HotfixBase, users_inputs: list[str]) -> None:
    """For a release with no digests. Only a fetched vLLM can still be compared, by its pin in the lock."""
    pin = plan.device.source_pin
    if pin and pin == released.lock.inputs.vllm_pin:
        users_inputs = [name for name in users_inputs if name != VLLM_TREE]
    if users_inputs:
        raise BuildError(
            f"{released.image.reference} is from an older vllm-kiln, which did not record the contents of "
            f"{', '.join(users_inputs)}. A hotfix would drop any change to that unnoticed.",
            "Build once without --from. That release records it, and takes hotfixes.",
        )


def _refuse_moved_base(locker: Locker, released: HotfixBase) -> None:
    pin = locker.base_pin()
    digest = released.image.labels.get("org.opencontainers.image.base.digest")
    if not (pin and digest and pin.image == released.document["spec"]["base"]["image"]):
        return
    if digest not in (pin.digest, pin.id):  # A base that no registry has is known by its id.
        raise BuildError(
            f"The lock pins {pin.image} at {pin.identity[:19]}, "
            f"but {released.image.reference} is built on {digest[:19]}.",
            _FULL_BUILD,
        )


def _refuse_moved_system(locker: Locker, released: HotfixBase) -> None:
    state = locker.state(released.vendor_base)
    if state.lock is None or state.lock.system is None:
        return
    wanted = state.lock.system.for_inputs(system_inputs(locker.device))
    installed = released.lock.system or LockedSystem()
    if not state.is_own:  # A parent's lock may have packages for steps that this device does not share.
        shared = [layer.wanted for layer in installed.layers]
        layers = [layer for layer in wanted.layers if layer.wanted in shared]
        wanted = wanted.model_copy(update={"layers": layers})
    versions = installed.versions()
    moves = [
        f"{name} {versions.get(name, '(none)')} -> {version}"
        for name, version in wanted.versions().items()
        if versions.get(name) != version
    ]
    if moves:
        raise BuildError(
            f"The OS in {state.path} differs from that of {released.image.reference}: {first_few(moves, 5)}.",
            f"{_FULL_BUILD}\nOr, to keep the release's OS, put the image's {LOCK_FILE} beside your device file "
            f"as {state.path.name}.",
        )


def _drop_what_built_ins_gained(
    device: Device, spec: dict[str, Any], released: Mapping[str, Any]
) -> list[str]:
    """A built-in device may gain variables and scripts. That must not bar the user's hotfix."""
    variables: dict[str, str] = {}
    scripts: set[str] = set()
    for file in reversed(device.files):
        if file not in device.users_files:
            built_in = read_spec(file)[0]
            variables.update(built_in.env)
            scripts.update(Path(step.script).name for step in built_in.steps if step.script)
    scripts -= {step["script"] for step in released.get("steps", ())}
    names = [
        name
        for name, value in spec["env"].items()
        if name not in released.get("env", {}) and variables.get(name) == value
    ]
    names += [step["script"] for step in spec["steps"] if step["script"] in scripts]
    spec["env"] = {name: value for name, value in spec["env"].items() if name not in names}
    spec["steps"] = [step for step in spec["steps"] if step["script"] not in scripts]
    return names


def _keep_what_built_ins_lost(
    device: Device, document: dict[str, Any], released: Mapping[str, Any]
) -> list[str]:
    """Nor must it bar a hotfix that a built-in device has lost a variable or a patch."""
    built_in_files = [file for file in device.chain if file not in device.users_files]
    if not built_in_files:
        return []
    retired = Retired.of(built_in_files[0].parent.name, device.spec)
    spec = document["spec"]
    released_variables = released["spec"].get("env", {})
    variables = [name for name, value in retired.variables.items() if released_variables.get(name) == value]
    spec["env"].update({name: released_variables[name] for name in variables})
    lost = set(released["spec"]["vllm"]["patches"]) - set(spec["vllm"]["patches"])
    patches = [patch for patch in retired.patches if patch in lost]
    spec["vllm"]["patches"] += patches
    document["source_patches"] += [patch for patch in patches if patch in released.get("source_patches", ())]
    document["patches"] += [record for record in released.get("patches", ()) if record["id"] in patches]
    return variables + patches


def _misfits(released: Mapping[str, Any], wanted: Mapping[str, Any]) -> Iterator[str]:
    for table in _FIXED:
        old = released["spec"].get(table)
        new = wanted["spec"][table]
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
        if state.lock and not state.inputs.adds_nothing:
            return state.lock
        return Lock(inputs=state.inputs, base=released.lock.base)
    if locked:
        raise locker.stale_error(state)
    return locker.refresh(replace(state, lock=released.lock))


def _lock_misfits(released: Lock, wanted: Lock) -> Iterator[str]:
    parts = ("conda", "vllm", "vllm_tree", "steps", "model")
    yield from (part for part in parts if getattr(released, part) != getattr(wanted, part))
    kept = {file.name for file in wanted.python}
    yield from (f"{file.name}, which it lacks" for file in released.python if file.name not in kept)
