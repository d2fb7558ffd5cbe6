"""The plan of an image: its Dockerfile, and the files that each layer is made from."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_kiln import paths
from vllm_kiln.devices.catalog import Device
from vllm_kiln.devices.schema import Base, Spec, Step
from vllm_kiln.devices.values import built_in_patches, conda_name, patch_id
from vllm_kiln.files import source_files, tree_files
from vllm_kiln.locking.lock_file import step_layer
from vllm_kiln.platforms import Platform
from vllm_kiln.rendering.base_environment import RUN_BASE_PYTHON, base_environment_script
from vllm_kiln.rendering.context import Content
from vllm_kiln.rendering.dockerfile import render_dockerfile, render_template, split_sections
from vllm_kiln.rendering.plugin_wheel import plugin_wheel

PLUGIN_WHEEL = "vllm_kiln_plugin.whl"
_INSTALLING = ("compile_bytecode.py", "installing.py", "stage_changes.py")
_PLUGIN_PACKAGE = paths.PLUGIN / "vllm_kiln_plugin"


@dataclass(frozen=True)
class Layer:
    name: str
    text: str
    """Its section of the Dockerfile, which ends in a stage of the same name."""
    text_with_mounts: str
    """The same for BuildKit. It gives the same files, and writes each only once."""
    files: Mapping[str, Content]
    needs_network: bool
    """Only system packages and the user's own instructions may; the rest install what was downloaded beforehand."""
    is_last: bool = False


@dataclass(frozen=True)
class Plan:
    device: Device
    platform: Platform
    dockerfile: str
    layers: tuple[Layer, ...]


def plan_image(device: Device, platform: Platform) -> Plan:
    plain, with_mounts = (
        render_dockerfile({**_template_values(device, platform), "mounts": mounts}, device.spec.template)
        for mounts in (False, True)
    )
    files, mounting = _layer_files(device), split_sections(with_mounts)
    online = {"system", *(layer for layer, step in _steps(device.spec).items() if step.script)}
    layers = (
        Layer(
            name,
            text,
            mounting[name],
            _under(name, files.get(name, {})),
            name in online or bool(device.spec.template),
            is_last=name == "plugin",
        )
        for name, text in split_sections(plain).items()
        if name != "downloads"
    )
    return Plan(device, platform, plain, tuple(layers))


def plan_hotfix(plan: Plan, document: Mapping[str, Any], *, adds_packages: bool) -> Plan:
    """The layers that go on top of a release, which will then describe itself by `document`."""
    device = plan.device
    values = {
        "adds_packages": adds_packages,
        "runtime_patches": _runtime_install_arguments(device),
        "user": device.spec.serve.user,
    }
    plain, with_mounts = (
        render_template("Hotfix.j2", {**values, "mounts": mounts}) for mounts in (False, True)
    )
    files = {
        "hotfix-packages": _scripts(*_INSTALLING, "install_hotfix_packages.py"),
        "hotfix": {
            **_scripts("install_hotfix.py"),
            **_source_patch_files(device),
            **_runtime_patch_files(device),
            "device.json": _json(document),
        },
    }
    layers = (
        Layer(
            name, text, split_sections(with_mounts)[name], _under(name, files[name]), False, name == "hotfix"
        )
        for name, text in split_sections(plain).items()
    )
    return Plan(device, plan.platform, plain, tuple(layers))


def _under(folder: str, files: Mapping[str, Content]) -> dict[str, Content]:
    return {f"{folder}/{name}": content for name, content in files.items()}


def patch_files(entry: str) -> list[Path]:
    return [Path(entry)] if Path(entry).is_absolute() else built_in_patches()[entry]


def runtime_patches(device: Device) -> list[str]:
    return [entry for entry in device.spec.vllm.patches if patch_files(entry)[0].suffix == ".py"]


def source_patches(device: Device) -> list[str]:
    return [entry for entry in device.spec.vllm.patches if patch_files(entry)[0].suffix != ".py"]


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
            for layer, step in _steps(spec).items()
        ],
        "compiles_kernels": spec.compiles_kernels,
        "build_variables": [f"{name}={value}" for name, value in spec.vllm.build_env.items()],
        "runtime_patches": _runtime_install_arguments(device),
        "vllm_version": spec.vllm.version + local_version,
        "environment": {**({"KILN_PORTABLE": "1"} if spec.serve.portable else {}), **spec.env},
        "entrypoint": [*(["tini", "--"] if has_tini else []), "python", "-m", "vllm_kiln_plugin.entrypoint"],
    }


def _steps(spec: Spec) -> dict[str, Step]:
    return {step_layer(number): step for number, step in enumerate(spec.steps, 1)}


def _adds_packages(spec: Spec) -> bool:
    return spec.vllm.source != "base" or bool(spec.python.packages) or any(not s.script for s in spec.steps)


def _scripts(*names: str) -> dict[str, Content]:
    return {name: paths.IN_IMAGE_SCRIPTS / name for name in names}


def device_document(device: Device) -> dict[str, Any]:
    """What an image says about itself."""
    return {
        "format": 1,
        "device": device.name,
        "rehearsal": device.rehearsal,
        "source_patches": list(map(patch_id, source_patches(device))),
        "runtime_patches": list(map(patch_id, runtime_patches(device))),
        "spec": _without_local_paths(device.spec),
    }


def _layer_files(device: Device) -> dict[str, dict[str, Content]]:
    installing = _scripts(*_INSTALLING)
    return {
        "base": _base_layer_files(device.spec.base),
        "system": _scripts("install_system.py", "stage_changes.py", "stage_everything.py"),
        **{
            layer: installing | _scripts("run_step.py", "probe_base.py") | _step_files(step)
            for layer, step in _steps(device.spec).items()
        },
        "kernels": installing | _scripts("compile_kernels.py") | _kernel_files(device.spec),
        "dependencies": installing | _scripts("install_dependencies.py", "record_protected.py"),
        "vllm": installing | _scripts("install_vllm.py") | _vllm_tree_files(device.spec),
        "patches": _patch_layer_files(device),
        "plugin": {
            **_scripts("install_plugin.py"),
            **_runtime_patch_files(device),
            "device.json": _json(device_document(device)),
            PLUGIN_WHEEL: plugin_wheel(),
        },
    }


def _runtime_patch_files(device: Device) -> dict[str, Content]:
    return {f"runtime/{Path(e).name}": Path(e) for e in runtime_patches(device) if Path(e).is_absolute()}


def _base_layer_files(base: Base) -> dict[str, Content]:
    if not base.image:
        return _scripts("compile_bytecode.py", "install_conda.sh")
    scripts = _scripts("adopt_base.py", "probe_base.py", "record_protected.py")
    return {**scripts, "base-environment.sh": base_environment_script(base).encode()}


def _vllm_tree_files(spec: Spec) -> dict[str, Content]:
    return _source_files(Path(spec.vllm.tree.path)) if spec.vllm.tree and spec.vllm.tree.path else {}


def _kernel_files(spec: Spec) -> dict[str, Content]:
    if not spec.compiles_kernels:
        return {}
    patches = {f"patches/{n:02}-{Path(file).name}": Path(file) for n, file in enumerate(spec.kernels.patches)}
    return {**patches, **_vllm_tree_files(spec)}


def _step_files(step: Step) -> dict[str, Content]:
    if step.script:
        return {f"script/{Path(step.script).name}": Path(step.script)}
    return _source_files(Path(step.source)) if step.source else {}


def _source_files(source: Path) -> dict[str, Content]:
    return _under("source/tree", tree_files(source)) if source.is_dir() else {f"source/{source.name}": source}


def _patch_layer_files(device: Device) -> dict[str, Content]:
    """Only the applier goes here, so that an edit elsewhere in the plugin leaves this layer alone."""
    files = _under("vllm_kiln_plugin/source_patches", source_files(_PLUGIN_PACKAGE / "source_patches"))
    files["vllm_kiln_plugin/__init__.py"] = b""
    return files | _source_patch_files(device)


def _source_patch_files(device: Device) -> dict[str, Content]:
    files: dict[str, Content] = {}
    patches = []
    for entry in source_patches(device):
        diffs = _under("diffs", {path.name: path for path in patch_files(entry)})
        files.update(diffs)
        patches.append(
            {"id": patch_id(entry), "files": list(diffs), "inherited": entry not in device.own_patches}
        )
    files["plan.json"] = _json(
        {"format": 1, "versions": {"vllm": device.spec.vllm.version}, "patches": patches}
    )
    return files


def _without_local_paths(spec: Spec) -> dict[str, Any]:
    document = spec.model_dump(mode="json", exclude={"ci", "size_budget"})
    if Path(spec.base.image).is_file():
        document["base"]["image"] = Path(spec.base.image).name
    document["kernels"]["patches"] = [Path(file).name for file in spec.kernels.patches]
    document["template"] = Path(spec.template).name
    document["steps"] = [
        {**step, **{key: Path(step[key]).name for key in ("package", "source", "script")}}
        for step in document["steps"]
    ]
    document["vllm"]["source"] = "tree" if spec.vllm.tree else spec.vllm.source
    document["vllm"]["patches"] = [patch_id(entry) for entry in spec.vllm.patches]
    document["python"]["packages"] = [Path(e).name if e.endswith(".whl") else e for e in spec.python.packages]
    return document


def _json(value: object) -> bytes:
    return (json.dumps(value, indent=1) + "\n").encode()
