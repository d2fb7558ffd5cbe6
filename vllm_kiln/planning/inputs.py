"""Read all the files that a device's image is made from, once. No later edit changes what a build is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vllm_kiln._util.files import value_sha256
from vllm_kiln._util.platforms import Platform
from vllm_kiln._util.plugin import describe_patches
from vllm_kiln._util.source_trees import list_tree
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.schema import Step
from vllm_kiln.devices.values import patch_files
from vllm_kiln.errors import UsageError, first_few
from vllm_kiln.planning.choices import refuse_open_choices
from vllm_kiln.planning.context import (
    EmptyFolder,
    Input,
    file_bytes,
    hashed_file,
    identity,
    under,
    user_script,
)
from vllm_kiln.planning.document import device_document
from vllm_kiln.planning.input_digests import input_digests
from vllm_kiln.planning.plugin_files import plugin_sources
from vllm_kiln.planning.settings import empty_references, full_vllm_version, image_variables, server_settings
from vllm_kiln.planning.team_dockerfile import TeamDockerfile
from vllm_kiln.planning.team_files import TeamFiles, team_files
from vllm_kiln.planning.user_template import Block, FinalSettings, UserTemplate

InputFiles = Mapping[str, Input]
"""By their names under /inputs."""


@dataclass(frozen=True)
class ImageInputs:
    device: Device
    platform: Platform
    device_file_hashes: Mapping[str, str]
    document: Mapping[str, Any]
    blocks: Mapping[str, Block]
    team_dockerfile: TeamDockerfile | None
    team_files: TeamFiles
    vllm_source: InputFiles
    kernel_patches: InputFiles
    step_files: Sequence[InputFiles]
    setup_scripts: Sequence[InputFiles]
    source_patches: InputFiles
    patched_packages: Sequence[str]
    runtime_patches: InputFiles
    plugin: Mapping[str, bytes]
    notices: Sequence[str]
    """What the user should know. Nothing that the device asks for is missing from the image."""
    stand_in: "ImageInputs | None"
    """What a rehearsal builds as its base."""
    ends_before: str = ""
    """A stand-in stops at this step, where a vendor's image does."""

    @property
    def base_image(self) -> str:
        return self.device.base_image(self.platform)


def read_inputs(device: Device, platform: Platform) -> ImageInputs:
    spec = device.spec
    notices = [*device.notices, *empty_references(spec)]
    diffs = [file for entry in device.source_patches for file in patch_files(entry)]
    headers = describe_patches(diffs)
    notices += [f"{header['id']}: {text}" for header in headers for text in header["notices"]]

    vllm_source: InputFiles = {}
    if spec.vllm.tree and spec.vllm.tree.path:
        vllm_source = _source(Path(spec.vllm.tree.path), notices, fetched=bool(device.source_pin))
    if device.has_tree_on_wheel:
        vllm_source = _only_the_package(vllm_source)
    step_files = [_files_of_step(step, notices) for step in spec.steps]
    own_files = team_files(device)
    blocks = _blocks(device, platform)
    dockerfile = TeamDockerfile.of(spec.base, platform) if spec.base.dockerfile else None
    refuse_open_choices(device, device.base_image(platform), dockerfile)
    kernel_patches = enumerate(map(Path, spec.kernels.patches if spec.compiles_kernels else ()))
    own_runtime_patches = filter(Path.is_absolute, map(Path, device.runtime_patches))
    inputs = ImageInputs(
        device=device,
        platform=platform,
        device_file_hashes=device.file_hashes,
        document=_document(device, own_files),
        blocks=blocks,
        team_dockerfile=dockerfile,
        team_files=own_files,
        vllm_source=vllm_source,
        kernel_patches={
            f"patches/{place:02}-{file.name}": file_bytes(file) for place, file in kernel_patches
        },
        step_files=step_files,
        setup_scripts=[_script(Path(script)) for script in spec.python.setup_scripts],
        source_patches={f"diffs/{file.name}": file_bytes(file) for file in diffs},
        # A diff whose paths name no package for certain may turn out to be vLLM's.
        patched_packages=sorted({"vllm", *(header["target"] for header in headers)}),
        runtime_patches={f"runtime/{file.name}": file_bytes(file) for file in own_runtime_patches},
        plugin=plugin_sources(),
        notices=notices,
        stand_in=_stand_in(device, platform),
    )
    return replace(inputs, document={**inputs.document, "input_digests": input_digests(inputs)})


def _only_the_package(source: InputFiles) -> InputFiles:
    """Nothing else of a tree reaches the image. The lock answers for its native code and its requirements."""
    return {
        name: content
        for name, content in source.items()
        if name.startswith("source/tree/vllm/") or not name.startswith("source/tree/")
    }


def _stand_in(device: Device, platform: Platform) -> ImageInputs | None:
    """It has vLLM unpatched, or none if the device itself installs that."""
    if device.stand_in is None:
        return None
    end = "patches" if device.spec.vllm.source == "base" else "dependencies"
    return replace(read_inputs(device.stand_in, platform), ends_before=end)


def _document(device: Device, own_files: TeamFiles) -> dict[str, Any]:
    document = device_document(device)
    if own_files.inputs:
        identities = {name: identity(content) for name, content in own_files.inputs.items()}
        document["files_digest"] = value_sha256(identities)
        document["file_digests"] = {target: identities[name] for name, target in own_files.targets.items()}
    return document


def _blocks(device: Device, platform: Platform) -> dict[str, Block]:
    spec = device.spec
    if not spec.template:
        return {}
    template = UserTemplate(Path(spec.template))
    values = {
        "device": device.name,
        "spec": spec,
        "rehearsal": device.rehearsal,
        "base_image": device.base_image(platform),
        "vllm_version": full_vllm_version(spec),
        "environment": image_variables(spec),
        "entrypoint": list(server_settings(device).entrypoint),
    }
    blocks = template.render(values)
    template.refuse_overridden(FinalSettings({"HOME", *image_variables(spec)}, spec.labels, spec.serve.user))
    return {block.name: block for block in blocks}


def _files_of_step(step: Step, notices: list[str]) -> InputFiles:
    if step.script:
        return _script(Path(step.script))
    return _source(Path(step.source), notices) if step.source else {}


def _script(script: Path) -> InputFiles:
    return {f"script/{script.name}": user_script(script)}


def _source(source: Path, notices: list[str], *, fetched: bool = False) -> InputFiles:
    if not source.is_dir():
        return {f"source/{source.name}": hashed_file(source)}
    tree = list_tree(source, fetched=fetched)
    if tree.links_to_ignored:
        raise UsageError(
            f"{source}: git ignores what {first_few(tree.links_to_ignored, 5)} links to, "
            "so the build would lack it.",
            "To leave it out, add the link to .gitignore too. To build with it, `git add --force` its target.",
        )
    notices += tree.notices
    files: dict[str, Input] = {name: hashed_file(path) for name, path in tree.files.items()}
    files.update(dict.fromkeys(tree.empty_folders, EmptyFolder()))
    return under("source/tree", files)
