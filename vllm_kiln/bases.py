"""Get the base that a plan starts from, when it is somebody else's."""

from __future__ import annotations

import re
from contextlib import suppress

import docker

from vllm_kiln.building import ImageBuild
from vllm_kiln.devices.schema import Spec
from vllm_kiln.engine.client import connect
from vllm_kiln.engine.pinned_base import pinned_base
from vllm_kiln.engine.pulling import local_image
from vllm_kiln.engine.vendor_base import ProbedBase, probe_base
from vllm_kiln.errors import UnavailableError
from vllm_kiln.locking.base_pins import read_pin
from vllm_kiln.locking.device_locks import current_lock
from vllm_kiln.locking.lock_file import BaseContents
from vllm_kiln.progress import Progress
from vllm_kiln.rendering.plan import Plan, base_reference
from vllm_kiln.site.settings import Site


def probed_base(
    client: docker.DockerClient,
    plan: Plan,
    site: Site,
    progress: Progress,
    engine: str = "auto",
    *,
    locked: bool = False,
    no_cache: bool = False,
) -> ProbedBase | None:
    device, reference = plan.device, base_reference(plan.device.spec, plan.platform)
    if not reference:
        return None
    if plan.stand_in:
        lock = current_lock(plan.stand_in.device, plan.platform, site, progress, locked=locked)
        image = ImageBuild(plan.stand_in, lock, client, site, progress, engine, no_cache).run().image
        repository, tag = reference.split(":")  # The name that a rendered Dockerfile starts from.
        client.api.tag(image.id, repository, tag)
    else:
        pin = read_pin(device, plan.platform, reference)
        image = pinned_base(client, device, reference, plan.platform, site, progress, locked=locked)
        plan.used.base_pin = pin or read_pin(device, plan.platform, reference)
    return probe_base(client, image, device, progress)


def move_pin(plan: Plan, site: Site, progress: Progress) -> None:
    reference = base_reference(plan.device.spec, plan.platform)
    pinned_base(connect(), plan.device, reference, plan.platform, site, progress, upgrade=True)


def base_to_lock_against(plan: Plan, site: Site, progress: Progress) -> BaseContents | None:
    """What the device declares stands in for a base that is not at hand, which spares a pull of many gigabytes."""
    device, reference = plan.device, base_reference(plan.device.spec, plan.platform)
    if not reference:
        return None
    declares = (
        device.spec.base.python and device.spec.base.glibc and not (device.stand_in or device.base_given)
    )
    if declares and not _is_at_hand(reference, plan, site):
        progress.note(
            f"{reference} is not here for {plan.platform}; locking against what {device.name} declares."
        )
        return _declared_contents(device.spec)
    try:
        probed = probed_base(connect(), plan, site, progress)
    except UnavailableError as error:
        without = "" if device.stand_in else "\nTo lock without the base, declare base.python and base.glibc."
        raise UnavailableError(error.problem, (error.remedy + without).strip()) from None
    return probed.contents if probed else None


def _is_at_hand(reference: str, plan: Plan, site: Site) -> bool:
    with suppress(UnavailableError):
        image = local_image(connect(), reference, site)
        return image is not None and image.platform == str(plan.platform)
    return False


def _declared_contents(spec: Spec) -> BaseContents:
    """A package counts as there if base.requires gives its exact version or its lowest."""
    bounds = {
        name: re.search(r"[=>~]=(\d[\w.+]*?)(\.\*)?(,|$)", text) for name, text in spec.base.requires.items()
    }
    packages = {name: bound[1] for name, bound in bounds.items() if bound}
    if spec.vllm.source == "base":
        packages["vllm"] = spec.vllm.version
    return BaseContents(python=spec.base.python, glibc=spec.base.glibc, packages=packages)
