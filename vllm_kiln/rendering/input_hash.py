"""One hash of all that a build is given. It needs no engine or network, and is the same on every machine."""

from __future__ import annotations

from vllm_kiln.files import value_sha256
from vllm_kiln.locking.base_pins import read_pin
from vllm_kiln.locking.device_locks import lock_state
from vllm_kiln.rendering.context import identity
from vllm_kiln.rendering.plan import Plan, base_reference


def input_hash(plan: Plan) -> str:
    """Once the plan is built, this reads no file: it is the hash of what was built."""
    lock, pin = plan.used.lock, plan.used.base_pin
    if lock:
        inputs = lock.inputs
    else:
        state = lock_state(plan.device, plan.platform)
        inputs, lock = state.inputs, state.lock
        pin = read_pin(plan.device, plan.platform, base_reference(plan.device.spec, plan.platform))
    layers = [
        [layer.text, layer.text_with_mounts, {name: identity(file) for name, file in layer.files.items()}]
        for layer in plan.layers
    ]
    locked = [inputs.model_dump(mode="json"), lock.digest if lock and not inputs.adds_nothing else None]
    return value_sha256([layers, locked, pin and pin.digest, plan.stand_in and input_hash(plan.stand_in)])
