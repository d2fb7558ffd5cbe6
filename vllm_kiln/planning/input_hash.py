"""One hash of all that a build is given, which is the same on every machine."""

from dataclasses import asdict

from vllm_kiln._util.files import value_sha256
from vllm_kiln.locking.device_locks import Locker
from vllm_kiln.locking.lock_file import Lock, LockInputs
from vllm_kiln.planning.inputs import ImageInputs
from vllm_kiln.planning.plan import make_plan
from vllm_kiln.planning.steps import step_inputs
from vllm_kiln.site.site import Site


def input_hash(inputs: ImageInputs, wanted: LockInputs, lock: Lock | None, base: str) -> str:
    plan = make_plan(inputs)
    steps = [[step.name, step_inputs(step)] for step in plan.steps]
    settings = [asdict(plan.first_settings), asdict(plan.last_settings)]
    system = [file.sha256 for file in lock.system.files] if lock and lock.system else []
    locked = lock.digest if lock and not wanted.adds_nothing else system
    start = [inputs.base_image, inputs.device.spec.base.os_image, base]
    return value_sha256([steps, settings, wanted.model_dump(mode="json"), locked, start])


def current_input_hash(inputs: ImageInputs, site: Site) -> str:
    """What a build would record if it started now. This needs no engine or network."""
    locker = Locker(inputs.device, inputs.platform, site)
    state = locker.state()
    if inputs.team_dockerfile:
        base = inputs.team_dockerfile.identity
    elif inputs.stand_in:
        base = current_input_hash(inputs.stand_in, site)
    else:
        pin = locker.base_pin()
        base = pin.digest if pin else ""
    return input_hash(inputs, state.inputs, state.lock, base)
