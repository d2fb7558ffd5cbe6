"""Tell whether a device's inputs have changed since its image was built."""

from dataclasses import replace

from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.building.manifest import read_manifest
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.variants import with_base_image, with_vllm_source
from vllm_kiln.engine.client import Engine
from vllm_kiln.errors import KilnError, PublishError
from vllm_kiln.evidence.records import Evidence
from vllm_kiln.locking.device_locks import Locker
from vllm_kiln.planning.input_hash import current_input_hash
from vllm_kiln.planning.plan import plan_image
from vllm_kiln.proving.history import History, LastBuild
from vllm_kiln.site.site import Site


def check_current(engine: Engine, claim: Evidence, device: Device) -> None:
    if has_changed_since(engine, claim, device):
        raise PublishError(
            f"The inputs of {device.name} have changed since {claim.image} was built, so it lacks the changes.",
            f"Run `build --device {device.name}` again, or undo the changes. "
            "To go back to an earlier release, give its tag to `promote`.\n"
            f"If only vllm-kiln was upgraded, run `smoke --image {claim.image} --report FILE`, "
            "and give `publish` that --report.",
        )


def has_changed_since(engine: Engine, claim: Evidence, device: Device) -> bool:
    """Whether the device's inputs are no longer those of that image. A report of `smoke` does not name them."""
    if not claim.id or claim.rehearsal:
        return False
    build = History(engine.site.cache).build_of(claim.id, device)
    if build is None and claim.inputs:
        build = LastBuild(evidence=claim, inputs=claim.inputs)
    if build is None or is_current(device, build, engine.site):
        return False
    image = engine.find(claim.id)
    if image is None:
        return True
    # Today's scan policy judges the image anyway, so a new exception needs no new build.
    spec = device.spec.model_copy(update={"scan": read_manifest(engine, image).spec.scan})
    return not is_current(replace(device, spec=spec), build, engine.site)


def is_current(device: Device, build: LastBuild, site: Site) -> bool:
    """Whether a build would still be given the same inputs."""
    try:
        platform = parse_platform(build.evidence.platform)
        if build.vllm_source:
            device = with_vllm_source(device, build.vllm_source)
        if build.base_image:
            device = with_base_image(device, build.base_image)
        if build.source_pin:
            device = replace(device, source_pin=build.source_pin)
        device = Locker(device, platform, site).with_local_source()
        return current_input_hash(plan_image(device, platform).inputs, site) == build.inputs
    except KilnError:  # The inputs could be read at the time of the build, so they have changed.
        return False
