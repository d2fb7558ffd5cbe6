"""The plan of an image: its steps and its settings. It is made from values alone, and is never changed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vllm_kiln._util.platforms import Platform
from vllm_kiln.devices.device import Device
from vllm_kiln.downloads.store import LockedFile
from vllm_kiln.locking.device_locks import Locker
from vllm_kiln.locking.lock_file import BasePin, Lock
from vllm_kiln.planning.base_python import ON_BASE_PYTHON
from vllm_kiln.planning.dockerfile import render_template
from vllm_kiln.planning.inputs import ImageInputs, read_inputs
from vllm_kiln.planning.recipe import Recipe
from vllm_kiln.planning.settings import (
    Settings,
    hotfix_settings,
    own_base_settings,
    server_settings,
    vendor_base_settings,
)
from vllm_kiln.planning.steps import BuildStep, commands_in
from vllm_kiln.site.site import Site


@dataclass(frozen=True)
class Plan:
    """An image's steps, as data. The Dockerfile is printed from them."""

    inputs: ImageInputs
    lock: Lock | None
    """A plan with none can be shown and rendered, but not built."""
    first_settings: Settings
    """What the steps run with."""
    steps: Sequence[BuildStep]
    last_settings: Settings
    """What the server runs with."""
    is_hotfix: bool = False

    @property
    def device(self) -> Device:
        return self.inputs.device

    @property
    def platform(self) -> Platform:
        return self.inputs.platform

    @property
    def base_image(self) -> str:
        return self.inputs.base_image

    @property
    def layers(self) -> Sequence[BuildStep]:
        """The steps, under their name in docs/reference/python-api.md. Most give one layer."""
        return self.steps

    @property
    def downloads_packages(self) -> bool:
        return any(step.downloads_from for step in commands_in(self.steps))

    @property
    def dockerfile(self) -> str:
        """In the form that any builder takes."""
        return self.printed(mounts=False)

    def printed(self, *, mounts: bool, parent: str = "", pins: Sequence[BasePin] = ()) -> str:
        """With `mounts` it needs BuildKit. With a `parent` it starts there, and its context has the downloads."""
        return render_template(
            "Dockerfile.j2",
            plan=self,
            parent=parent,
            mounts=mounts,
            pinned={pin.image: f"{pin.image}@{pin.digest}" for pin in pins if pin.digest},
            run_base_python=ON_BASE_PYTHON,
        )

    def locker(self, site: Site) -> Locker:
        return Locker(self.device, self.platform, site)


def make_plan(
    inputs: ImageInputs, lock: Lock | None = None, base_variables: Mapping[str, str] | None = None
) -> Plan:
    """`base_variables` are what the scripts and the venv of a vendor's base set."""
    first = vendor_base_settings(base_variables or {}) if inputs.base_image else own_base_settings()
    last = Settings() if inputs.ends_before else server_settings(inputs.device)
    return Plan(inputs, lock, first, Recipe(inputs, lock).image_steps(), last)


def plan_image(device: Device, platform: Platform, lock: Lock | None = None) -> Plan:
    return make_plan(read_inputs(device, platform), lock)


def plan_hotfix(
    inputs: ImageInputs, lock: Lock, document: Mapping[str, Any], added: Sequence[LockedFile]
) -> Plan:
    steps = Recipe(inputs, lock).hotfix_steps(document, added)
    return Plan(
        inputs, lock, Settings(user="root"), steps, hotfix_settings(inputs.device.spec), is_hotfix=True
    )
