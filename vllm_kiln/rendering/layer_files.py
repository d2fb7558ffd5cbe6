"""The files that each layer is made from."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_kiln import paths
from vllm_kiln.devices.catalog import Device
from vllm_kiln.devices.schema import Base, Spec, Step
from vllm_kiln.devices.values import built_in_patches, patch_id
from vllm_kiln.files import source_files, tree_files
from vllm_kiln.locking.lock_file import step_layer
from vllm_kiln.rendering.base_environment import base_environment_script
from vllm_kiln.rendering.context import Content
from vllm_kiln.rendering.plugin_wheel import plugin_wheel

PLUGIN_WHEEL = "vllm_kiln_plugin.whl"
_INSTALLING = ("compile_bytecode.py", "installing.py", "stage_changes.py")
_PLUGIN_PACKAGE = paths.PLUGIN / "vllm_kiln_plugin"


def under(folder: str, files: Mapping[str, Content]) -> dict[str, Content]:
    return {f"{folder}/{name}": content for name, content in files.items()}


def patch_files(entry: str) -> list[Path]:
    return [Path(entry)] if Path(entry).is_absolute() else built_in_patches()[entry]


def runtime_patches(device: Device) -> list[str]:
    return [entry for entry in device.spec.vllm.patches if patch_files(entry)[0].suffix == ".py"]


def source_patches(device: Device) -> list[str]:
    return [entry for entry in device.spec.vllm.patches if patch_files(entry)[0].suffix != ".py"]


def numbered_steps(spec: Spec) -> dict[str, Step]:
    return {step_layer(number): step for number, step in enumerate(spec.steps, 1)}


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


def layer_files(device: Device) -> dict[str, dict[str, Content]]:
    installing = _scripts(*_INSTALLING)
    trimming = installing | {"trim.json": _json(device.spec.trim.model_dump())}
    return {
        "base": _base_layer_files(device.spec.base),
        "system": _scripts("install_system.py", "stage_changes.py", "stage_everything.py"),
        **{
            layer: installing | _scripts("run_step.py", "probe_base.py") | _step_files(step)
            for layer, step in numbered_steps(device.spec).items()
        },
        "kernels": installing | _scripts("compile_kernels.py") | _kernel_files(device.spec),
        "dependencies": trimming
        | _scripts("install_dependencies.py", "record_protected.py", "strip_symbols.py"),
        "vllm": trimming | _scripts("install_vllm.py") | _vllm_tree_files(device.spec),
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
        return _scripts("compile_bytecode.py", "install_conda.sh", "strip_symbols.py")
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
    return under("source/tree", tree_files(source)) if source.is_dir() else {f"source/{source.name}": source}


def _patch_layer_files(device: Device) -> dict[str, Content]:
    """Only the applier goes here, so that an edit elsewhere in the plugin leaves this layer alone."""
    files = under("vllm_kiln_plugin/source_patches", source_files(_PLUGIN_PACKAGE / "source_patches"))
    files["vllm_kiln_plugin/__init__.py"] = b""
    return files | _source_patch_files(device)


def _source_patch_files(device: Device) -> dict[str, Content]:
    files: dict[str, Content] = {}
    patches = []
    for entry in source_patches(device):
        diffs = under("diffs", {path.name: path for path in patch_files(entry)})
        files.update(diffs)
        patches.append(
            {"id": patch_id(entry), "files": list(diffs), "inherited": entry not in device.own_patches}
        )
    files["plan.json"] = _json(
        {"format": 1, "versions": {"vllm": device.spec.vllm.version}, "patches": patches}
    )
    return files


def _without_local_paths(spec: Spec) -> dict[str, Any]:
    document = spec.model_dump(mode="json", exclude={"ci", "size_budget", "trim"})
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


def hotfix_files(device: Device, document: Mapping[str, Any]) -> dict[str, dict[str, Content]]:
    return {
        "hotfix-packages": _scripts(*_INSTALLING, "install_hotfix_packages.py"),
        "hotfix": {
            **_scripts("install_hotfix.py"),
            **_source_patch_files(device),
            **_runtime_patch_files(device),
            "device.json": _json(document),
        },
    }
