"""Turn a plan into an image on the engine.

A full build, a hotfix and a stand-in differ only in their plans and in the image that they start from.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vllm_kiln.building.assembling import Assembly
from vllm_kiln.building.labels import Origin, origin_of
from vllm_kiln.building.whole_dockerfile import build_dockerfile
from vllm_kiln.devices.device import Device
from vllm_kiln.engine.archives import bytes_added
from vllm_kiln.engine.builders import Builder
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.loading import load_new_image
from vllm_kiln.errors import BuildError
from vllm_kiln.evidence.records import LayerSize, describe_layers, megabytes
from vllm_kiln.planning.plan import Plan
from vllm_kiln.planning.settings import Settings

_UNITS = {"MB": 10**6, "GB": 10**9}


@dataclass(frozen=True)
class Built:
    image: Image
    layers: list[LayerSize]


def build_image(
    engine: Engine, plan: Plan, root: Image, *, builder: Builder | None = None, no_cache: bool = False
) -> Built:
    """With a `builder`, that builds the rendered Dockerfile. Otherwise the tool makes each layer itself."""
    origin = origin_of(engine, plan, root)
    if builder:
        return _build_with(builder, plan, root, origin, no_cache)
    assembly = Assembly(engine, plan, root, no_cache=no_cache)
    assembly.add(plan.steps)
    _check_budget(plan.device, sum(layer.size for layer in assembly.sizes), assembly.sizes)

    configuration = plan.last_settings.applied_to(assembly.image.configuration)
    configuration = Settings(labels=origin.labels).applied_to(configuration)
    image = replace(assembly.image, configuration=configuration, created=origin.created)
    tag = f"{_tag_prefix(plan)}-{image.digest[7:19]}"
    if found := engine.find(tag):
        return Built(found, assembly.sizes)
    with engine.site.progress.step("Load the image", "load"):
        return Built(load_new_image(engine, image, tag), assembly.sizes)


def _build_with(builder: Builder, plan: Plan, root: Image, origin: Origin, no_cache: bool) -> Built:
    engine = builder.engine
    image = build_dockerfile(builder, plan, root, origin.labels, _tag_prefix(plan), no_cache=no_cache)
    sizes = [LayerSize(name="whole", size=image.size - root.size)]
    # No store counts less than the files, so the slow and exact count is needed only above the budget.
    if sizes[0].size > _budget(plan.device):
        _check_budget(plan.device, bytes_added(engine, image, root), sizes)
    return Built(image, sizes)


def _tag_prefix(plan: Plan) -> str:
    version = re.sub(r"[^\w.]", "-", plan.device.labelled_vllm)[:100]
    return f"{plan.device.repository}:{version}"


def _budget(device: Device) -> float:
    text = device.spec.size_budget
    if not text or device.rehearsal:
        return float("inf")
    return float(text[:-2]) * _UNITS[text[-2:]]


def _check_budget(device: Device, added: int, layers: Sequence[LayerSize]) -> None:
    """The budget is for what the build adds, since somebody else's base weighs what it weighs."""
    if added > _budget(device):
        raise BuildError(
            f"{device.name} adds {megabytes(added)} to its base, and its size_budget is {device.spec.size_budget}.",
            f"Layers: {describe_layers(layers)}\nTrim what grew, or raise size_budget in {device.file}.",
        )
