"""Find somebody else's image, and hold it at the digest that it had when a device first used it."""

import os
from dataclasses import replace
from pathlib import Path

from vllm_kiln._util.files import value_sha256
from vllm_kiln.engine.archives import load_base
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.loading import config_digest
from vllm_kiln.engine.transfers import pull_image, registry_digests
from vllm_kiln.errors import BuildError, UnavailableError
from vllm_kiln.locking.device_locks import Locker
from vllm_kiln.locking.lock_file import BasePin

_ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")


class MissingBaseError(UnavailableError):
    """The base is neither on the engine nor to be pulled."""


def pinned_base(
    engine: Engine, locker: Locker, *, locked: bool = False, upgrade: bool = False
) -> tuple[Image, str]:
    """Return the image and the digest that is pinned for it. A base that has no pin yet gets one."""
    device = locker.device
    reference = device.base_image(locker.platform)
    pin = None if upgrade else locker.base_pin()
    if device.base_given or "@" in reference:
        return find_base(engine, locker, reference), pin.digest if pin else ""
    if pin:
        return image_at_pin(engine, locker, pin, "base"), pin.digest
    pulls = upgrade and device.spec.base.pull and engine.site.settings.may_pull
    image = find_base(
        engine, locker, pull_image(engine, reference, str(locker.platform)).reference if pulls else reference
    )
    if pin := None if locked else pin_of(engine, image, reference):
        locker.pin_base(pin)
    return image, pin.digest if pin else ""


def pin_of(engine: Engine, image: Image, reference: str) -> BasePin | None:
    """Only a digest from that repository, or from its mirror, can be pulled from there again."""
    homes = {_repository_of(engine.site.settings.pull_reference(reference)), _repository_of(reference)}
    homes |= {home.removeprefix("docker.io/").removeprefix("library/") for home in homes}
    digests = [it.partition("@")[2] for it in registry_digests(engine, image) if _repository_of(it) in homes]
    return BasePin(image=reference, digest=digests[0], id=config_digest(engine, image)) if digests else None


def image_at_pin(engine: Engine, locker: Locker, pin: BasePin, upgraded_as: str) -> Image:
    tagged = engine.local(pin.image, str(locker.platform))
    is_pinned = tagged and (tagged.id in (pin.id, pin.digest) or config_digest(engine, tagged) == pin.id)
    try:
        return find_base(
            engine, locker, pin.image if is_pinned else f"{_repository_of(pin.image)}@{pin.digest}"
        )
    except MissingBaseError as error:
        move = f"`lock --device {locker.device.name} --upgrade-package {upgraded_as}` pins what {pin.image} is now."
        raise MissingBaseError(f"{error.problem}\nThat digest is pinned; {move}", error.remedy) from None


def loaded_tag(image_id: str) -> str:
    """For an image that came with no tag."""
    return f"vllm-kiln/loaded:{image_id[7:19]}"


def _repository_of(reference: str) -> str:
    folders, slash, last = reference.partition("@")[0].rpartition("/")
    return folders + slash + last.partition(":")[0]


def find_base(engine: Engine, locker: Locker, reference: str) -> Image:
    platform = str(locker.platform)
    if reference.endswith(_ARCHIVE_SUFFIXES) or os.path.isfile(reference):
        image = _load_archive(engine, Path(reference).expanduser())
    elif found := engine.local(reference, platform):
        image = found
        if found.id.removeprefix("sha256:").startswith(reference.removeprefix("sha256:")):
            # BuildKit takes no id in FROM.
            image = replace(found, reference=engine.tag(found.id, loaded_tag(found.id)))
    elif not locker.device.spec.base.pull:
        raise MissingBaseError(f"{reference} is not on this engine, and no registry has it.")
    else:
        try:
            image = pull_image(engine, reference, platform)
        except UnavailableError as error:
            raise MissingBaseError(error.problem, error.remedy) from None
    if image.platform != platform:
        raise BuildError(
            f"The base {reference} is for {image.platform}, but the image is to be for {platform}.",
            f"Supply a base for {platform} with --base-image, or give --platform {image.platform}.",
        )
    return image


def _load_archive(engine: Engine, path: Path) -> Image:
    if not path.is_file():
        problem = f"--base-image {path}: there is no such file."
        raise UnavailableError(problem, "Give the file that the vendor sent.")
    # The tag remembers the file, so that its gigabytes are read once.
    version = value_sha256([str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns])[:12]
    if image := engine.find(tag := f"vllm-kiln/loaded:{version}"):
        return image
    with engine.site.progress.step(f"Load {path.name}", "base"):
        image = load_base(engine, path)
    return replace(image, reference=engine.tag(image.id, tag))
