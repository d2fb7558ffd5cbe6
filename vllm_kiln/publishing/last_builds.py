"""Find the last build of a device file, and notice if the file's inputs have changed since."""

from __future__ import annotations

import json
from typing import Any

import docker

from vllm_kiln.devices.catalog import Device
from vllm_kiln.devices.overrides import with_base_image, with_vllm_source
from vllm_kiln.engine.client import find_image
from vllm_kiln.engine.containers import read_image_file
from vllm_kiln.errors import KilnError, PublishError
from vllm_kiln.evidence import ImageEvidence
from vllm_kiln.image_manifest import DEVICE_FILE
from vllm_kiln.local_records import LastBuild, last_build, last_build_by_name
from vllm_kiln.locking.device_locks import with_local_source
from vllm_kiln.platforms import parse_platform
from vllm_kiln.progress import Progress
from vllm_kiln.publishing.gate import rehearsal_error
from vllm_kiln.rendering.input_hash import input_hash
from vllm_kiln.rendering.layer_files import device_document
from vllm_kiln.rendering.plan import plan_image
from vllm_kiln.site.settings import Site


def last_built(client: docker.DockerClient, device: Device, site: Site, progress: Progress) -> ImageEvidence:
    build = last_build(device) or _built_by_first_release(client, device)
    if build is None and last_build(device, rehearsal=True):
        raise rehearsal_error(f"The only build of {device.name} here")
    if build is None:
        raise PublishError(
            f"{device.name} has not been built and tested on this machine from {device.file}.",
            f"Run `build --device {device.name}` first, or give `publish` the --report of its `build` or `smoke`.",
        )
    if build.evidence.id and build.inputs != _inputs_now(device, build, site, progress):
        progress.note(
            f"warning: The inputs of {device.name} have changed since {build.evidence.image} was built. "
            "That image does not have the changes; build again to include them."
        )
    return build.evidence


def _inputs_now(device: Device, build: LastBuild, site: Site, progress: Progress) -> str | None:
    try:
        platform = parse_platform(build.evidence.platform)
        device = with_vllm_source(device, build.vllm_source) if build.vllm_source else device
        device = with_base_image(device, build.base_image) if build.base_image else device
        return input_hash(plan_image(with_local_source(device, platform, site, progress), platform))
    except KilnError:  # They could be read when it was built.
        return None


def _built_by_first_release(client: docker.DockerClient, device: Device) -> LastBuild | None:
    """Its record does not name the device file, so the image must show that it was made from this one."""
    evidence = last_build_by_name(device)
    if not (evidence and evidence.id and find_image(client, evidence.id)):
        return None
    built = json.loads(read_image_file(client, evidence.id, DEVICE_FILE) or b"null")
    is_this_device = built and _is_within(built["spec"], device_document(device)["spec"])
    return LastBuild(evidence=evidence, inputs=evidence.inputs) if is_this_device else None


def _is_within(old: Any, new: Any) -> bool:
    if isinstance(old, dict) and isinstance(new, dict):
        return all(_is_within(value, new.get(key)) for key, value in old.items())
    return bool(old == new)
