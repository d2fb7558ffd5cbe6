"""One hash of all that a build is given. It needs no engine or network, and is the same on every machine."""

from __future__ import annotations

from pathlib import Path

from vllm_kiln.files import value_sha256
from vllm_kiln.locking.base_pins import read_pin
from vllm_kiln.locking.device_locks import lock_state
from vllm_kiln.rendering.context import Content, content_sha256
from vllm_kiln.rendering.layer_files import PLUGIN_WHEEL
from vllm_kiln.rendering.plan import Plan, base_reference


def input_hash(plan: Plan) -> str:
    state = lock_state(plan.device, plan.platform)
    pin = read_pin(plan.device, plan.platform, base_reference(plan.device.spec, plan.platform))
    layers = [
        [
            layer.text,
            layer.text_with_mounts,
            {name: _identity(name, file) for name, file in layer.files.items()},
        ]
        for layer in plan.layers
    ]
    lock = [state.inputs.model_dump(mode="json"), state.lock and state.lock.digest]
    return value_sha256([layers, lock, pin and pin.digest])


def _identity(name: str, content: Content) -> str:
    # That wheel is named by a hash of its sources; its own bytes depend on the machine's zlib.
    return (
        content.stem if name.endswith(PLUGIN_WHEEL) and isinstance(content, Path) else content_sha256(content)
    )
