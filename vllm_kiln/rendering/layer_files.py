"""The files that each layer is made from. Each is read here, once."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_kiln import paths
from vllm_kiln.devices.catalog import Device
from vllm_kiln.devices.schema import Base, Spec, Step
from vllm_kiln.devices.values import built_in_patches, patch_id
from vllm_kiln.errors import UsageError
from vllm_kiln.files import source_files
from vllm_kiln.locking.lock_file import step_layer
from vllm_kiln.rendering.base_environment import base_environment_script
from vllm_kiln.rendering.context import (
    EmptyFolder,
    HeldFile,
    Input,
    file_bytes,
    hashed_file,
    is_executable,
    reading,
)
from vllm_kiln.rendering.plugin_wheel import plugin_wheel
from vllm_kiln.source_trees import list_tree
from vllm_kiln.user_files import read_text

_INSTALLING = ("compile_bytecode.py", "installing.py", "stage_changes.py")
_APPLIER = "vllm_kiln_plugin/source_patches/"


def under(folder: str, files: Mapping[str, Input]) -> dict[str, Input]:
    return {f"{folder}/{name}": content for name, content in files.items()}


def patch_files(entry: str) -> list[Path]:
    return [Path(entry)] if Path(entry).is_absolute() else built_in_patches()[entry]


def runtime_patches(device: Device) -> list[str]:
    return [entry for entry in device.spec.vllm.patches if patch_files(entry)[0].suffix == ".py"]


def source_patches(device: Device) -> list[str]:
    return [entry for entry in device.spec.vllm.patches if patch_files(entry)[0].suffix != ".py"]


def numbered_steps(spec: Spec) -> dict[str, Step]:
    return {step_layer(number): step for number, step in enumerate(spec.steps, 1)}


def _scripts(*names: str) -> dict[str, Input]:
    return {name: (paths.IN_IMAGE_SCRIPTS / name).read_bytes() for name in names}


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


def layer_files(device: Device) -> tuple[dict[str, dict[str, Input]], list[str]]:
    """Return each layer's files, and a notice of whatever had to be left out."""
    spec = device.spec
    notices: list[str] = []
    installing = _scripts(*_INSTALLING)
    trimming = installing | {"trim.json": _json(spec.trim.model_dump())}
    tree = spec.vllm.tree.path if spec.vllm.tree else ""
    vllm_source = _source_files(Path(tree), notices, fetched=bool(device.source_pin)) if tree else {}
    plugin = {
        name: path.read_bytes()
        for name, path in source_files(paths.PLUGIN).items()
        if not name.startswith("patches/")
    }
    files = {
        "base": _base_layer_files(spec.base),
        "system": _scripts("install_system.py", "stage_changes.py", "stage_everything.py"),
        **{
            layer: installing | _scripts("run_step.py", "probe_base.py") | _step_files(step, notices)
            for layer, step in numbered_steps(spec).items()
        },
        "kernels": installing | _scripts("compile_kernels.py") | _kernel_patch_files(spec) | vllm_source,
        "dependencies": trimming
        | _scripts("install_dependencies.py", "record_protected.py", "strip_symbols.py"),
        "vllm": trimming | _scripts("install_vllm.py") | vllm_source,
        "patches": {
            # Only the applier goes here, so that an edit elsewhere in the plugin leaves this layer alone.
            **{name: content for name, content in plugin.items() if name.startswith(_APPLIER)},
            "vllm_kiln_plugin/__init__.py": b"",
            **_source_patch_files(device),
        },
        "plugin": {
            **_scripts("install_plugin.py"),
            **_runtime_patch_files(device),
            "device.json": _json(device_document(device)),
            "vllm_kiln_plugin.whl": plugin_wheel(plugin),
        },
    }
    return files, notices


def _runtime_patch_files(device: Device) -> dict[str, Input]:
    return {
        f"runtime/{Path(e).name}": file_bytes(Path(e))
        for e in runtime_patches(device)
        if Path(e).is_absolute()
    }


def _base_layer_files(base: Base) -> dict[str, Input]:
    if not base.image:
        return _scripts("compile_bytecode.py", "install_conda.sh", "strip_symbols.py")
    scripts = _scripts("adopt_base.py", "probe_base.py", "record_protected.py")
    return {**scripts, "base-environment.sh": base_environment_script(base).encode()}


def _kernel_patch_files(spec: Spec) -> dict[str, Input]:
    patches = map(Path, spec.kernels.patches if spec.compiles_kernels else ())
    return {f"patches/{number:02}-{path.name}": file_bytes(path) for number, path in enumerate(patches)}


def _step_files(step: Step, notices: list[str]) -> dict[str, Input]:
    if step.script:
        return {f"script/{Path(step.script).name}": _user_script(Path(step.script))}
    return _source_files(Path(step.source), notices) if step.source else {}


def _user_script(path: Path) -> Input:
    """bash takes a carriage return or a byte order mark for a part of the command."""
    try:
        return HeldFile(read_text(path).encode(), is_executable(path))
    except UsageError:
        with reading(path), path.open("rb") as stream:
            if stream.readline(1000).endswith(b"\r\n"):
                raise
        return hashed_file(path)  # A vendor's installer carries an archive, which must stay as it is.


def _source_files(source: Path, notices: list[str], *, fetched: bool = False) -> dict[str, Input]:
    if not source.is_dir():
        return {f"source/{source.name}": hashed_file(source)}
    tree = list_tree(source, fetched=fetched)
    notices += tree.notices
    files = {name: hashed_file(path) for name, path in tree.files.items()}
    return under("source/tree", {**files, **dict.fromkeys(tree.empty_folders, EmptyFolder())})


def _source_patch_files(device: Device) -> dict[str, Input]:
    files: dict[str, Input] = {}
    patches = []
    for entry in source_patches(device):
        diffs = under("diffs", {path.name: file_bytes(path) for path in patch_files(entry)})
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


def hotfix_files(device: Device, document: Mapping[str, Any]) -> dict[str, dict[str, Input]]:
    return {
        "hotfix-packages": _scripts(*_INSTALLING, "install_hotfix_packages.py"),
        "hotfix": {
            **_scripts("install_hotfix.py"),
            **_source_patch_files(device),
            **_runtime_patch_files(device),
            "device.json": _json(document),
        },
    }
