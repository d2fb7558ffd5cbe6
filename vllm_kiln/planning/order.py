"""The order of an image's steps: from those that seldom change to those that often do."""

from collections.abc import Collection

from vllm_kiln.devices.device import Device
from vllm_kiln.locking.lock_file import Lock, step_layer
from vllm_kiln.planning.download_layout import PACKAGES
from vllm_kiln.planning.inputs import ImageInputs

MODEL = "model"
SETUP = "setup"
MODEL_INFO = "model-info"
SYSTEM = "system"
TEAM_SYSTEM = "team-system"
_OWN_VLLM = ("vllm.source", "vllm.build_packages", "vllm.build_env")


def step_order(inputs: ImageInputs, lock: Lock | None) -> list[str]:
    """A name may stand for no step or, like the model's, for several."""
    device = inputs.device
    device_steps = [step_layer(number) for number in range(1, len(device.spec.steps) + 1)]
    names = [
        "base",
        "after_base",
        SYSTEM,
        "kernels",
        "dependencies",
        "after_dependencies",
        "vllm",
        "after_vllm",
    ]
    # The model information is slow to make, so it goes below the patches. A server checks it against them.
    names += [*device_steps, SETUP, MODEL_INFO, "patches", "plugin", "before_user"]

    # What a team adds goes as high as it can, which is below the first step of its own that may need it.
    needing_files = {"plugin", *inputs.blocks.keys() & {"after_vllm"}}
    if "steps" in device.own_keys:
        needing_files.update(device_steps)
    if "python.setup_scripts" in device.own_keys:
        needing_files.add(SETUP)
    _insert(names, MODEL, {*needing_files, "patches"})
    if "vllm.patches" in device.own_keys:
        needing_files.add("patches")
    needing_packages = needing_files | (inputs.blocks.keys() & {"after_dependencies"})
    if device.own_keys.intersection(_OWN_VLLM) and device.spec.vllm.source != "base":
        needing_packages.add("vllm")
    _insert(names, TEAM_SYSTEM, {"dependencies"} if _compiles_below(device, lock) else needing_packages)
    _insert(names, PACKAGES, needing_packages)
    _insert(names, "files", needing_files)
    return names[: names.index(inputs.ends_before)] if inputs.ends_before else names


def _insert(names: list[str], name: str, before: Collection[str]) -> None:
    place = next(place for place, other in enumerate(names) if other in before)
    names.insert(place, name)


def _compiles_below(device: Device, lock: Lock | None) -> bool:
    """Whether the team's packages are among the dependencies, where one may need the team's compiler."""
    if lock is None or lock.stacking or not device.adds_packages:
        return False
    return any(not file.file.endswith(".whl") for file in lock.python)


def system_packages(inputs: ImageInputs) -> dict[str, list[str]]:
    """What each of the two steps installs, as `apt=NAME` and `dnf=NAME`."""
    device = inputs.device
    # The lowest layers cannot be the parent's then, and may need the team's system packages.
    shapes_base = "after_base" in inputs.blocks or device.own_keys.intersection(
        ("base", "kernels", *_OWN_VLLM)
    )
    packages: dict[str, list[str]] = {SYSTEM: [], TEAM_SYSTEM: []}
    for manager, name in device.spec.system.by_manager:
        is_teams = name in device.own_system and not shapes_base
        packages[TEAM_SYSTEM if is_teams else SYSTEM].append(f"{manager}={name}")
    return packages


def lockable_system_packages(inputs: ImageInputs) -> list[list[str]]:
    """A team's Dockerfile, or a block below them, may add sources and packages, which only its build can show."""
    if inputs.team_dockerfile or "after_base" in inputs.blocks:
        return []
    order = step_order(inputs, None)
    return [packages for name, packages in system_packages(inputs).items() if packages and name in order]
