"""Get the base that a plan starts from, when it is somebody else's."""

from __future__ import annotations

from dataclasses import replace

import docker

from vllm_kiln.building import ImageBuild
from vllm_kiln.engine.vendor_base import ProbedBase, find_base, probe_base
from vllm_kiln.locking.device_locks import current_lock
from vllm_kiln.progress import Progress
from vllm_kiln.rendering.plan import Plan, base_reference, plan_image
from vllm_kiln.site.settings import Site


def probed_base(
    client: docker.DockerClient, plan: Plan, site: Site, progress: Progress, engine: str = "auto"
) -> ProbedBase | None:
    device, reference = plan.device, base_reference(plan.device.spec, plan.platform)
    if not reference:
        return None
    if device.stand_in:
        stand_in = plan_image(device.stand_in, plan.platform)
        # It stops where a vendor's image does: with vLLM unpatched, or before vLLM if the recipe installs that.
        wanted = ("base", "dependencies", "vllm") if device.spec.vllm.source == "base" else ("base",)
        stand_in = replace(stand_in, layers=tuple(layer for layer in stand_in.layers if layer.name in wanted))
        lock = current_lock(device.stand_in, plan.platform, site, progress, locked=False)
        image = ImageBuild(stand_in, lock, client, site, progress, engine).run()
    else:
        image = find_base(client, device.spec.base, reference, plan.platform, site, progress)
    return probe_base(client, image, device, progress)
