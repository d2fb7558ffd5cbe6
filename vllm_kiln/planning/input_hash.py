"""One hash of all that a build is given, which is the same on every machine."""

from dataclasses import asdict

from vllm_kiln._util.files import value_sha256
from vllm_kiln.locking.device_locks import Locker
from vllm_kiln.locking.lock_file import Lock, LockInputs
from vllm_kiln.planning.inputs import ImageInputs
from vllm_kiln.planning.lock_request import lock_request
from vllm_kiln.planning.plan import make_plan
from vllm_kiln.planning.steps import step_inputs
from vllm_kiln.site.site import Site


def input_hash(inputs: ImageInputs, wanted: LockInputs, lock: Lock | None, base: str) -> str:
    plan = make_plan(inputs)
    steps = [[step.name, step_inputs(step)] for step in plan.steps]
    settings = [asdict(plan.first_settings), asdict(plan.last_settings)]
    locked: str | list[str] = []
    if lock and not wanted.adds_nothing:
        locked = lock.digest
    elif lock and lock.system:
        locked = [file.sha256 for file in lock.system.files]
    start = [inputs.base_image, inputs.device.spec.base.os_image, base]
    return value_sha256([steps, settings, wanted.model_dump(mode="json"), locked, start])


def current_input_hash(inputs: ImageInputs, site: Site) -> str:
    """What a build would record if it started now. This needs no engine or network."""
    state = Locker(inputs.device, inputs.platform, site).state()
    return input_hash(inputs, state.inputs, state.lock, base_identity(inputs, site))


def base_identity(inputs: ImageInputs, site: Site) -> str:
    """What the input hash knows of somebody else's base."""
    if inputs.stand_in:
        return current_input_hash(inputs.stand_in, site)
    request = lock_request(inputs, site)
    if inputs.team_dockerfile:
        pins = {name: pin.identity for name, pin in request.pins.stored().items()}
        return value_sha256([inputs.team_dockerfile.identity, pins])
    pin = request.locker.base_pin()
    return pin.identity if pin else ""
