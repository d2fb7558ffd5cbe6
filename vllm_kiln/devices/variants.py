"""A device as one run changes it: on another base, from another vLLM, or as a rehearsal on the CPU."""

import os
import re
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from vllm_kiln._util import paths
from vllm_kiln._util.masking import contains_password
from vllm_kiln._util.tables import PASSWORD_REFUSED
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.reading import merge, read_spec
from vllm_kiln.devices.schema import Rehearsal, Step, System, VllmTree
from vllm_kiln.devices.values import matches_any, package_name
from vllm_kiln.devices.variables import as_plain_text
from vllm_kiln.errors import UsageError
from vllm_kiln.host.hardware import Hardware
from vllm_kiln.registry.references import refuse_password_in

_SOURCES = "Give a folder, archive, wheel, URL or git+URL@REF."
_CPU_PLATFORM = "vllm.platforms.cpu.CpuPlatform"


def with_keys(device: Device, table: str, **keys: Any) -> Device:
    """With another `vllm.version`, a device no longer stays on the built-in parent of its lock."""
    on_todays_parent = with_keys(device.on_todays_parent, table, **keys) if device.on_todays_parent else None
    changed = getattr(device.spec, table).model_copy(update=keys)
    spec = device.spec.model_copy(update={table: changed})
    if on_todays_parent and spec.vllm.version != device.spec.vllm.version:
        return replace(
            device, spec=on_todays_parent.spec, parent=on_todays_parent.parent, on_todays_parent=None
        )
    return replace(device, spec=spec, on_todays_parent=on_todays_parent)


def with_built_commit(device: Device, commit: str, version: str) -> Device:
    """Fill in what `vllm.commit` stands for. The device stays on the parent that it has."""
    vllm = device.spec.vllm.model_copy(update={"commit": commit, "version": version})
    return replace(device, spec=device.spec.model_copy(update={"vllm": vllm}), commit_is_resolved=True)


def with_other_vllm(device: Device, version: str, commit: str) -> Device:
    """On that release or, with a full `commit`, on that commit and its version."""
    return replace(with_keys(device, "vllm", version=version, commit=commit), commit_is_resolved=True)


def with_vllm_source(device: Device, source: str) -> Device:
    """Take a path, an address, or `git+ADDRESS[@REF]` as pip writes it."""
    if "://" in source and contains_password(source):
        raise UsageError(f"--vllm-source: {PASSWORD_REFUSED}")
    keys = _source_keys(source)
    if "path" in keys and not os.path.exists(keys["path"]):
        raise UsageError(f"--vllm-source: {keys['path']} does not exist.", _SOURCES)
    try:
        tree = VllmTree.model_validate(keys)
    except ValidationError as error:
        problem = error.errors()[0]["ctx"]["error"]
        raise UsageError(f"--vllm-source: {problem}", _SOURCES) from None
    # The budget was set for the device's own vLLM.
    device = replace(device, spec=device.spec.model_copy(update={"size_budget": ""}))
    device = with_keys(device, "vllm", source=tree)
    return replace(device, overridden=True, chosen_keys=device.chosen_keys | {"vllm.source"})


def _source_keys(source: str) -> dict[str, str]:
    """The `[vllm.source]` table that means the same."""
    if source.startswith("git+") or ("://" in source and source.endswith(".git")):
        address = source.removeprefix("git+")
        with_ref = re.fullmatch(r"(\w+://[^/]*/[^@]*)@(.+)", address)
        if with_ref:
            return {"git": with_ref[1], "ref": with_ref[2]}
        return {"git": address}
    if "://" in source:
        return {"url": source}
    return {"path": os.path.abspath(os.path.expanduser(source))}


def with_base_image(device: Device, reference: str) -> Device:
    refuse_password_in(reference)
    device = with_keys(device, "base", image=reference, arm64_image="", dockerfile="", pull=True)
    return replace(device, overridden=True, base_given=True)


def as_rehearsal(device: Device, catalog: Catalog) -> Device:
    rehearsal = device.spec.rehearsal
    if not (rehearsal.stand_in and device.spec.base.image):
        raise UsageError(
            f"{device.name} has no rehearsal.",
            "Build it without --rehearse. A device on a vendor's base names its stand-in under [rehearsal].",
        )
    on_todays_parent = as_rehearsal(device.on_todays_parent, catalog) if device.on_todays_parent else None
    if rehearsal.recipe:
        (recipe,) = catalog.select([rehearsal.recipe])
        device = _on_top_of(recipe, device)
    (stand_in,) = Catalog([paths.STAND_INS, *catalog.user_folders]).select([rehearsal.stand_in])
    spec = device.spec
    changes = {
        "steps": [step for step in spec.steps if not _is_skipped(step, rehearsal)],
        "env": spec.env | _rehearsal_variables(rehearsal),
        "hardware": Hardware(),
        "system": System(),
        "rehearsal": rehearsal,
    }
    device = replace(device, spec=spec.model_copy(update=changes))
    public_only = {name: range_ for name, range_ in spec.base.requires.items() if name == "torch"}
    image = f"vllm-kiln/stand-in:{stand_in.name}"
    device = with_keys(device, "base", image=image, arm64_image="", dockerfile="", requires=public_only)
    kernels = {} if rehearsal.cpu_mode else {"portable": True, "platform_class": _CPU_PLATFORM}
    device = with_keys(device, "serve", args=spec.serve.args + rehearsal.args, **kernels)
    # What the stand-in had to leave out is missing from the rehearsal too.
    left_out = [*spec.python.exclude, *stand_in.spec.python.exclude, *rehearsal.skip_steps]
    device = with_keys(device, "python", exclude=list(dict.fromkeys(left_out)))
    return replace(device, rehearsal=True, stand_in=stand_in, on_todays_parent=on_todays_parent)


def _is_skipped(step: Step, rehearsal: Rehearsal) -> bool:
    return bool(step.package) and matches_any(package_name(step.package), rehearsal.skip_steps)


def _rehearsal_variables(rehearsal: Rehearsal) -> dict[str, str]:
    variables = {}
    if rehearsal.card:
        variables["KILN_SIMULATED_CARD"] = rehearsal.card
    if rehearsal.cpu_mode:
        variables["KILN_PORTABLE"] = "0"  # The stand-in is itself an image in portable mode.
        variables.update(rehearsal.cpu_mode)
    return {name: as_plain_text(value) for name, value in variables.items()}


def _on_top_of(recipe: Device, device: Device) -> Device:
    """A user's own files go on top of the other recipe, so that their patches and packages are rehearsed."""
    own_files = [file for file in device.files if file not in recipe.files]
    spec = recipe.spec
    for file in reversed(own_files):
        spec = merge(spec, read_spec(file)[0], [])
    own_chain = [file for file in device.chain if file in own_files]
    return replace(device, spec=spec, chain=(*own_chain, *recipe.chain), files=(*own_files, *recipe.files))
