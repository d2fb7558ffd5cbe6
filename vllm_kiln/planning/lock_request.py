"""Tell `resolve` which images and system packages a device needs locked."""

from vllm_kiln.locking.device_locks import Locker
from vllm_kiln.locking.pins import Pins, needs_pin
from vllm_kiln.locking.resolve import LockRequest
from vllm_kiln.planning.inputs import ImageInputs
from vllm_kiln.planning.order import lockable_system_packages
from vllm_kiln.site.site import Site


def lock_request(inputs: ImageInputs, site: Site) -> LockRequest:
    locker = Locker(inputs.device, inputs.platform, site)
    platforms = {name: platform for name, platform in _outside_images(inputs).items() if needs_pin(name)}
    return LockRequest(locker, Pins(locker, platforms), lockable_system_packages(inputs))


def _outside_images(inputs: ImageInputs) -> dict[str, str]:
    """The platform of each image that the device's files name as a start."""
    if source := inputs.team_dockerfile:
        return {name: source.platform_of(name) for name in source.parents}
    if inputs.base_image and not inputs.device.base_given:
        return {inputs.base_image: str(inputs.platform)}
    return {}
