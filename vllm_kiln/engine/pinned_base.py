"""Find a vendor's base at the digest that its device pinned, and pin one that is new."""

from __future__ import annotations

import docker

from vllm_kiln.devices.catalog import Device
from vllm_kiln.engine.client import Image
from vllm_kiln.engine.pulling import local_image, pull_image
from vllm_kiln.engine.vendor_base import MissingBaseError, find_base
from vllm_kiln.locking.base_pins import BasePin, read_pin, repository_of, write_pin
from vllm_kiln.platforms import Platform
from vllm_kiln.progress import Progress
from vllm_kiln.site.settings import Site


def pinned_base(
    client: docker.DockerClient,
    device: Device,
    reference: str,
    platform: Platform,
    site: Site,
    progress: Progress,
    *,
    locked: bool = False,
    upgrade: bool = False,
) -> Image:
    base = device.spec.base
    if device.base_given or "@" in reference:
        return find_base(client, base, reference, platform, site, progress)
    pin = None if upgrade else read_pin(device, platform, reference)
    if pin:
        tagged = local_image(client, reference, site)
        wanted = reference if tagged and tagged.id == pin.id else pin.reference
        try:
            return find_base(client, base, wanted, platform, site, progress)
        except MissingBaseError as error:
            move = f"`lock --device {device.name} --upgrade-package base` pins what {reference} is now."
            raise MissingBaseError(f"{error.problem}\nThat digest is pinned; {move}", error.remedy) from None
    if upgrade and base.pull and site.may_pull:
        reference_now = pull_image(client, reference, str(platform), site, progress).reference
    else:
        reference_now = reference
    image = find_base(client, base, reference_now, platform, site, progress)
    if (digest := _digest(image, reference, site)) and not locked:
        path = write_pin(device, platform, BasePin(image=reference, digest=digest, id=image.id))
        progress.note(f"Wrote {path}: {reference} is pinned at {digest}")
    return image


def _digest(image: Image, reference: str, site: Site) -> str:
    """Only a digest from that repository, or from its mirror, can be pulled from there again."""
    homes = {repository_of(site.pull_reference(reference)), repository_of(reference)}
    homes |= {home.removeprefix("docker.io/").removeprefix("library/") for home in homes}
    return next(
        (entry.partition("@")[2] for entry in image.repo_digests if repository_of(entry) in homes), ""
    )
