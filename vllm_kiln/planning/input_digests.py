"""The digests of the inputs that device.json only names. A hotfix compares them, as it cannot apply them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from vllm_kiln._util.files import SKIPPED_FOLDERS, value_sha256
from vllm_kiln._util.paths import BUILT_IN_DEVICES
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.values import patch_files
from vllm_kiln.planning.context import EmptyFolder, Input, identity
from vllm_kiln.planning.team_context import TeamContext
from vllm_kiln.planning.team_dockerfile import TeamDockerfile
from vllm_kiln.planning.user_template import Block

VLLM_TREE = "the vLLM source tree"
# These differ between two checkouts of the same files.
_CACHE_FOLDERS = SKIPPED_FOLDERS - {".venv"}


class ReadInputs(Protocol):
    """The part of `ImageInputs` that is needed here."""

    @property
    def device(self) -> Device: ...
    @property
    def blocks(self) -> Mapping[str, Block]: ...
    @property
    def team_dockerfile(self) -> TeamDockerfile | None: ...
    @property
    def vllm_source(self) -> Mapping[str, Input]: ...
    @property
    def kernel_patches(self) -> Mapping[str, Input]: ...
    @property
    def step_files(self) -> Sequence[Mapping[str, Input]]: ...
    @property
    def setup_scripts(self) -> Sequence[Mapping[str, Input]]: ...


@dataclass(frozen=True)
class FixedInput:
    name: str
    """Its key in device.json, and its name in messages. It has no path of this machine."""
    digest: str
    is_users: bool
    """Otherwise it comes with the tool."""


def input_digests(inputs: ReadInputs) -> dict[str, str]:
    return {fixed.name: fixed.digest for fixed in fixed_inputs(inputs)}


def fixed_inputs(inputs: ReadInputs) -> Iterator[FixedInput]:
    device = inputs.device
    spec = device.spec
    names: list[str] = []
    for step, files in zip(spec.steps, inputs.step_files, strict=True):
        if path := step.script or step.source:
            name = f"the step {Path(path).name}"
            names.append(name)
            if names.count(name) > 1:
                name += f" ({names.count(name)})"
            yield FixedInput(name, _digest(files), _is_users(path))
    for path, files in zip(spec.python.setup_scripts, inputs.setup_scripts, strict=True):
        yield FixedInput(f"the setup script {Path(path).name}", _digest(files), _is_users(path))
    if spec.template:
        texts = {name: block.text for name, block in inputs.blocks.items()}
        name = f"the template {Path(spec.template).name}"
        yield FixedInput(name, value_sha256(texts), _is_users(spec.template))
    if inputs.vllm_source:
        yield FixedInput(VLLM_TREE, _digest(inputs.vllm_source), is_users=True)
    if inputs.kernel_patches:
        is_users = any(map(_is_users, spec.kernels.patches))
        yield FixedInput("kernels.patches", _digest(inputs.kernel_patches), is_users)
    if inputs.team_dockerfile:
        digest = _dockerfile_digest(inputs.team_dockerfile, device)
        yield FixedInput("base.dockerfile or what it copies", digest, _is_users(spec.base.dockerfile))
    has_own_trim = any(key.partition(".")[0] == "trim" for key in device.own_keys)
    yield FixedInput("trim", value_sha256(spec.trim.model_dump(mode="json")), has_own_trim)


def _is_users(path: str) -> bool:
    return not Path(path).is_relative_to(BUILT_IN_DEVICES)


def _digest(files: Mapping[str, Input]) -> str:
    return value_sha256({name: identity(content) for name, content in files.items()})


def _dockerfile_digest(dockerfile: TeamDockerfile, device: Device) -> str:
    # Every hotfix edits the device file or a patch, and the context is often the folder that has them.
    edited = set(device.files)
    for entry in device.spec.vllm.patches:
        edited.update(patch_files(entry))
    contexts = {"": dockerfile.context, **dockerfile.named_folders}
    contents = {name: _copied_files(context, edited) for name, context in contexts.items()}
    options = [dockerfile.base.target, dockerfile.base.build_args, dockerfile.named_images]
    return value_sha256([dockerfile.text, contents, options])


def _copied_files(context: TeamContext, left_out: set[Path]) -> dict[str, str]:
    files = {}
    for name, member in context.members.items():
        if isinstance(member.content, EmptyFolder) or _CACHE_FOLDERS.intersection(name.split("/")):
            continue
        if context.is_read(name) and context.folder / name not in left_out:
            files[name] = member.content_identity
    return files
