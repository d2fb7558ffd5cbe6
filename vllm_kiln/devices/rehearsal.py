"""Turn a vendor's device into its rehearsal: the same recipe, on a stand-in base, computing on the CPU."""

from __future__ import annotations

from dataclasses import replace

from vllm_kiln import paths
from vllm_kiln.devices.catalog import Catalog, Device
from vllm_kiln.devices.consistency import matches_any
from vllm_kiln.devices.merging import merge
from vllm_kiln.devices.overrides import with_keys
from vllm_kiln.devices.reading import read_spec
from vllm_kiln.devices.schema import Hardware, System
from vllm_kiln.devices.values import package_name
from vllm_kiln.errors import UsageError

_CPU_PLATFORM = "vllm.platforms.cpu.CpuPlatform"


def as_rehearsal(device: Device, catalog: Catalog) -> Device:
    rehearsal = device.spec.rehearsal
    if not (rehearsal.stand_in and device.spec.base.image):
        raise UsageError(
            f"{device.name} has no rehearsal.",
            "Build it without --rehearse. A device on a vendor's base names its stand-in under [rehearsal].",
        )
    if rehearsal.recipe:
        (recipe,) = catalog.select([rehearsal.recipe])
        device = _over(recipe, device)
    (stand_in,) = Catalog([paths.STAND_INS, *catalog.user_folders]).select([rehearsal.stand_in])
    spec = device.spec
    steps = [
        s
        for s in spec.steps
        if not (s.package and matches_any(package_name(s.package), rehearsal.skip_steps))
    ]
    simulated = {"KILN_SIMULATED_CARD": rehearsal.card} if rehearsal.card else {}
    changes = {"steps": steps, "env": spec.env | simulated, "hardware": Hardware(), "system": System()}
    device = replace(device, spec=spec.model_copy(update={**changes, "rehearsal": rehearsal}))
    public_only = {name: range_ for name, range_ in spec.base.requires.items() if name == "torch"}
    device = with_keys(
        device, "base", image=f"vllm-kiln/stand-in:{stand_in.name}", arm64_image="", requires=public_only
    )
    device = with_keys(
        device, "serve", portable=True, platform_class=_CPU_PLATFORM, args=spec.serve.args + rehearsal.args
    )
    # What the stand-in had to leave out is missing from the rehearsal too.
    left_out = [*spec.python.exclude, *stand_in.spec.python.exclude, *rehearsal.skip_steps]
    device = with_keys(device, "python", exclude=list(dict.fromkeys(left_out)))
    return replace(device, rehearsal=True, stand_in=stand_in)


def _over(recipe: Device, device: Device) -> Device:
    """A user's own files go on top of the other recipe, so that their patches and packages are rehearsed."""
    spec = recipe.spec
    for file in reversed(device.chain):
        if file not in recipe.chain:
            spec = merge(spec, read_spec(file)[0], [])
    chain = tuple(file for file in device.chain if file not in recipe.chain) + recipe.chain
    return replace(device, spec=spec, chain=chain)
