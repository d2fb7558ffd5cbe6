"""What an image says about itself, in /opt/kiln/device.json. It contains no path of this machine."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_kiln._util.files import value_sha256
from vllm_kiln._util.masking import redact_arguments
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.requirements import Direct
from vllm_kiln.devices.schema import Spec
from vllm_kiln.devices.values import patch_files, patch_id
from vllm_kiln.locking.lock_file import Lock
from vllm_kiln.planning.context import file_bytes, identity
from vllm_kiln.planning.fixes import declared_fixes
from vllm_kiln.planning.team_files import MODEL_FOLDER

_ONLY_FOR_THE_BUILD: dict[str, Any] = {
    **dict.fromkeys(("ci", "git_ignored", "include", "reproducible", "size_budget", "trim"), True),
    "serve": {"extra_flags", "remove_args"},
    "smoke": {"remove_args"},
}


def device_document(device: Device) -> dict[str, Any]:
    patches = []
    for entry in device.spec.vllm.patches:
        patches += [_patch_record(entry, file) for file in patch_files(entry)]
    configured = redact_arguments(device.configured_arguments)
    return {
        "format": 1,
        "device": device.name,
        "rehearsal": device.rehearsal,
        **({"base_given": True} if device.base_given else {}),
        **_unreleased_vllm(device),
        **({"configured_args": configured} if configured else {}),
        "source_patches": list(map(patch_id, device.source_patches)),
        "runtime_patches": list(map(patch_id, device.runtime_patches)),
        "patches": patches,
        "spec": _without_paths(device.spec),
    }


def _unreleased_vllm(device: Device) -> dict[str, str]:
    return {"vllm_commit": device.vllm_commit, "vllm_label": device.vllm_label} if device.vllm_label else {}


def with_locked_facts(document: Mapping[str, Any], lock: Lock | None) -> dict[str, Any]:
    whole = dict(document)
    if lock and lock.torch:
        whole["torch"] = lock.torch
    if lock and lock.model:
        whole["model"] = {"name": lock.model.model, "revision": lock.model.revision, "folder": MODEL_FOLDER}
    return whole


def _without_paths(spec: Spec) -> dict[str, Any]:
    stored = spec.model_dump(mode="json", exclude=_ONLY_FOR_THE_BUILD)
    if Path(spec.base.image).is_file():
        stored["base"]["image"] = _name(spec.base.image)
    stored["base"].update(dockerfile=_name(spec.base.dockerfile), context="", contexts={}, secrets=[])
    stored["template"] = _name(spec.template)
    stored["kernels"]["patches"] = list(map(_name, spec.kernels.patches))
    for step in stored["steps"]:
        step.update({key: _name(step[key]) for key in ("package", "source", "script")})
    stored["vllm"]["source"] = "tree" if spec.vllm.tree else spec.vllm.source
    if not spec.vllm.commit:
        del stored["vllm"]["commit"]
    stored["vllm"]["patches"] = list(map(patch_id, spec.vllm.patches))
    stored["python"]["packages"] = list(map(_package_without_place, spec.python.packages))
    stored["python"]["requirements"] = list(map(_name, spec.python.requirements))
    stored["python"]["setup_scripts"] = list(map(_name, spec.python.setup_scripts))
    stored["files"] = {target: _name(source) for target, source in spec.files.items() if source}
    stored["serve"]["start_scripts"] = list(map(_name, spec.serve.start_scripts))
    stored["serve"]["model"] = _model_without_place(spec.serve.model)
    stored["smoke"]["models"] = list(map(_listed_model, spec.smoke.models))
    stored["smoke"]["run"] = command_digest(spec.smoke.run)
    stored["compare"] = {
        "against": spec.compare.against,
        "model": _model_without_place(spec.compare.model),
        "prompts": _name(spec.compare.prompts),
    }
    return stored


def command_digest(command: str) -> str:
    """An image has only this of `smoke.run`. The command may name secrets and paths, and no image may supply one."""
    return value_sha256(command)[:16] if command else ""


def _model_without_place(model: str) -> str:
    return _name(model) if model.startswith("/") else model


def _listed_model(model: str) -> str:
    """A later test must not take a folder's name for that of a model on a hub."""
    return f"./{_name(model)}" if model.startswith("/") else model


def _name(path: str) -> str:
    return Path(path).name


def _package_without_place(entry: str) -> str:
    direct = Direct.of(entry)
    if direct is None:
        return entry
    return direct.name or direct.file_name


def _patch_record(entry: str, file: Path) -> dict[str, Any]:
    content = file_bytes(file)
    fixes = declared_fixes(content.decode(json.detect_encoding(content), "replace"))
    return {"id": patch_id(entry), "file": file.name, "sha256": identity(content), "fixes": fixes}
