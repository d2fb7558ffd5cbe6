"""The plan of an image: its Dockerfile, and the files that each layer is made from."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from vllm_kiln.devices.catalog import Device
from vllm_kiln.devices.schema import Spec
from vllm_kiln.devices.values import conda_name, patch_id
from vllm_kiln.locking.base_pins import BasePin
from vllm_kiln.locking.lock_file import Lock
from vllm_kiln.platforms import Platform
from vllm_kiln.rendering.base_environment import RUN_BASE_PYTHON
from vllm_kiln.rendering.context import Input
from vllm_kiln.rendering.dockerfile import SKELETON, render_template, split_sections
from vllm_kiln.rendering.layer_files import hotfix_files, layer_files, numbered_steps, runtime_patches, under
from vllm_kiln.rendering.user_template import UserTemplate

_SMALL_LAYERS = ("patches", "plugin", "hotfix")
_MOUNTING_RUN = re.compile(r"^RUN --mount=from=\S+,target=/(\w+) (?:--mount=\S+ )*(\[.*\])$", re.MULTILINE)


@dataclass(frozen=True)
class PythonStep:
    command: list[str]
    files: Mapping[str, Input]
    """By their paths in the image."""
    rest: str
    """The section without it, which changes no file."""


@dataclass(frozen=True)
class Layer:
    name: str
    text: str
    """Its section of the Dockerfile, which ends in a stage of the same name."""
    text_with_mounts: str
    """The same for BuildKit. It gives the same files, and writes each only once."""
    files: Mapping[str, Input]
    needs_network: bool
    """Only system packages and the user's own instructions may; the rest install what was downloaded beforehand."""
    is_last: bool = False

    @property
    def python_step(self) -> PythonStep | None:
        """Its one command, if that is the tool's own Python and writes a few files."""
        found = _MOUNTING_RUN.search(self.text_with_mounts)
        if self.name not in _SMALL_LAYERS or self.needs_network or not found:
            return None
        files = {found[1] + name.removeprefix(self.name): content for name, content in self.files.items()}
        return PythonStep(json.loads(found[2]), files, self.text_with_mounts.replace(found[0], ""))


@dataclass
class Used:
    """Filled in by the build, which may have to write the lock and the pin first."""

    lock: Lock | None = None
    base_pin: BasePin | None = None


@dataclass(frozen=True)
class Plan:
    device: Device
    platform: Platform
    dockerfile: str
    layers: tuple[Layer, ...]
    notices: tuple[str, ...] = ()
    """What the device asks for, and the image will not have."""
    stand_in: Plan | None = None
    """What a rehearsal builds as its base."""
    used: Used = field(default_factory=Used, compare=False)


def plan_image(device: Device, platform: Platform) -> Plan:
    values = _template_values(device, platform)
    template = UserTemplate(Path(device.spec.template)) if device.spec.template else None
    render = template.render if template else partial(render_template, SKELETON)
    dockerfile, plain = split_sections(render({**values, "mounts": False}))
    _, mounting = split_sections(render({**values, "mounts": True}))
    files, notices = layer_files(device)
    notices += template.notices(values) if template else []
    online = {"system", *(layer for layer, step in numbered_steps(device.spec).items() if step.script)}
    layers = (
        Layer(
            name,
            text,
            mounting[name],
            under(name, files.get(name, {})),
            name in online or bool(template),
            is_last=name == "plugin",
        )
        for name, text in plain.items()
        if name != "downloads"
    )
    return Plan(device, platform, dockerfile, tuple(layers), tuple(notices), _plan_stand_in(device, platform))


def _plan_stand_in(device: Device, platform: Platform) -> Plan | None:
    """It stops where a vendor's image does: with vLLM unpatched, or before vLLM if the recipe installs that."""
    if not device.stand_in:
        return None
    plan = plan_image(device.stand_in, platform)
    wanted = ("base", "dependencies", "vllm") if device.spec.vllm.source == "base" else ("base",)
    return replace(plan, layers=tuple(layer for layer in plan.layers if layer.name in wanted))


def plan_hotfix(plan: Plan, document: Mapping[str, Any], *, adds_packages: bool) -> Plan:
    """The layers that go on top of a release, which will then describe itself by `document`."""
    device = plan.device
    values = {
        "adds_packages": adds_packages,
        "runtime_patches": _runtime_install_arguments(device),
        "user": device.spec.serve.user,
    }
    dockerfile, plain = split_sections(render_template("Hotfix.j2", {**values, "mounts": False}))
    _, mounting = split_sections(render_template("Hotfix.j2", {**values, "mounts": True}))
    files = hotfix_files(device, document)
    layers = (
        Layer(name, text, mounting[name], under(name, files[name]), False, name == "hotfix")
        for name, text in plain.items()
    )
    return Plan(device, plan.platform, dockerfile, tuple(layers))


def _runtime_install_arguments(device: Device) -> list[str]:
    arguments = []
    for entry in runtime_patches(device):
        arguments.append(f"/inputs/runtime/{Path(entry).name}" if Path(entry).is_absolute() else entry)
        arguments += [] if entry in device.own_patches else [f"--inherited={patch_id(entry)}"]
    return [*arguments, f"--version=vllm={device.spec.vllm.version}"]


def base_reference(spec: Spec, platform: Platform) -> str:
    """Somebody else's base, or nothing where `Dockerfile.base` makes ours."""
    return (
        spec.base.arm64_image
        if platform.architecture == "arm64" and spec.base.arm64_image
        else spec.base.image
    )


def _template_values(device: Device, platform: Platform) -> dict[str, object]:
    spec, base = device.spec, base_reference(device.spec, platform)
    local_version = f"+{spec.vllm.local_version}" if spec.vllm.local_version else ""
    has_tini = not base and "tini" in map(conda_name, spec.base.conda)
    return {
        "device": device.name,
        "spec": spec,
        "rehearsal": device.rehearsal,
        "base_image": base,
        "run_base_python": f". /inputs/base-environment.sh; {RUN_BASE_PYTHON}",
        "adds_packages": _adds_packages(spec),
        "system_packages": [
            *(f"apt={name}" for name in (*spec.system.packages, *spec.system.apt)),
            *(f"dnf={name}" for name in (*spec.system.packages, *spec.system.dnf)),
        ],
        "steps": [
            {
                "layer": layer,
                "kind": "package" if step.package else "source" if step.source else "script",
                "variables": [f"{name}={value}" for name, value in step.env.items()],
            }
            for layer, step in numbered_steps(spec).items()
        ],
        "compiles_kernels": spec.compiles_kernels,
        "build_variables": [f"{name}={value}" for name, value in spec.vllm.build_env.items()],
        "runtime_patches": _runtime_install_arguments(device),
        "vllm_version": spec.vllm.version + local_version,
        "environment": {**({"KILN_PORTABLE": "1"} if spec.serve.portable else {}), **spec.env},
        "entrypoint": [*(["tini", "--"] if has_tini else []), "python", "-m", "vllm_kiln_plugin.entrypoint"],
    }


def _adds_packages(spec: Spec) -> bool:
    return spec.vllm.source != "base" or bool(spec.python.packages) or any(not s.script for s in spec.steps)
