"""What each layer weighs, how that changed, and the device's budget for all of them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import suppress

from vllm_kiln.devices.catalog import Device
from vllm_kiln.errors import BuildError
from vllm_kiln.evidence import LayerSize
from vllm_kiln.files import write_atomically
from vllm_kiln.paths import cache_folder
from vllm_kiln.rendering.plan import Plan

_UNITS = {"MB": 10**6, "GB": 10**9}
_NOTICEABLE = 50_000


def compared_with_last_build(plan: Plan, layers: Sequence[LayerSize]) -> list[LayerSize]:
    path = cache_folder("sizes", plan.device.repository) / f"{plan.platform.architecture}.json"
    earlier = {}
    with suppress(OSError, ValueError):
        earlier = json.loads(path.read_bytes())
    write_atomically(path, json.dumps({**earlier, **{layer.name: layer.size for layer in layers}}))
    return [
        layer.model_copy(update={"growth": layer.size - earlier.get(layer.name, 0) if earlier else None})
        for layer in layers
    ]


def check_budget(device: Device, layers: Sequence[LayerSize]) -> None:
    """The budget is for what the build adds, since somebody else's base weighs what it weighs."""
    budget, added = device.spec.size_budget, sum(layer.size for layer in layers)
    if budget and not device.rehearsal and added > float(budget[:-2]) * _UNITS[budget[-2:]]:
        raise BuildError(
            f"{device.name} adds {_megabytes(added)} to its base, and its size_budget is {budget}.",
            f"Layers: {describe_layers(layers)}\nTrim what grew, or raise size_budget in {device.file}.",
        )


def describe_layers(layers: Sequence[LayerSize]) -> str:
    return ", ".join(
        f"{layer.name} {_megabytes(layer.size)}"
        + (f" ({_megabytes(layer.growth, '+')})" if layer.growth and abs(layer.growth) >= _NOTICEABLE else "")
        for layer in layers
    )


def _megabytes(size: int, sign: str = "") -> str:
    return f"{size / 1e6:{sign}.{1 if abs(size) < 1e7 else 0}f} MB"
