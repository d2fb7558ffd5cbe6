"""Pin the images that a build starts from, and find each at its pin. A tag can move, and a pin does not."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_kiln._util.files import value_sha256
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.engine.archives import load_base
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.loading import config_digest
from vllm_kiln.engine.transfers import pull_image, registry_digests
from vllm_kiln.errors import BuildError, PublishError, UnavailableError, UsageError
from vllm_kiln.locking.device_locks import Locker
from vllm_kiln.locking.lock_file import BasePin
from vllm_kiln.registry.references import parse_reference
from vllm_kiln.registry.repository import Repository

_ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")


class MissingBaseError(UnavailableError):
    """The base is neither on the engine nor to be pulled."""


def is_own_image(name: str) -> bool:
    """Whether vllm-kiln made it. Its digest changes with each commit, so a committed pin could never match."""
    return name.startswith("vllm-kiln/")


def needs_pin(name: str) -> bool:
    return "@" not in name and not is_own_image(name)


@dataclass(frozen=True)
class Pins:
    """The pins of one device: that of a vendor's base, or those of the images in a team's Dockerfile."""

    locker: Locker
    platforms: Mapping[str, str]
    """The platform of each image that needs a pin, by the image's name."""

    def stored(self) -> dict[str, BasePin]:
        pins = {name: self.locker.pin_for(name) for name in self.platforms}
        return {name: pin for name, pin in pins.items() if pin}

    def missing(self) -> list[str]:
        stored = self.stored()
        return [name for name in self.platforms if name not in stored]

    def open_names(self) -> list[str]:
        """The images with no pin, and those that no registry has. Like a local wheel, these may be replaced."""
        stored = self.stored()
        return [name for name in self.platforms if name not in stored or not stored[name].digest]

    def current(self, engine: Engine, name: str, *, upgrade: bool) -> BasePin:
        """A pin of what the name means now. With `upgrade`, the registry counts before the engine's copy."""
        platform = self.platforms[name]
        if engine.site.settings.may_pull and _may_be_in_a_registry(self.locker, name):
            local = engine.local(name, platform)
            if upgrade:
                pull_again(engine, name, platform)
            elif local is None or local.platform != platform:
                return _ask_registry(engine, name, platform)
        image = _find_image(engine, self.locker, name, platform)
        if image.platform != platform:
            raise MissingBaseError(f"{name} is here only for {image.platform}, and not for {platform}.")
        return pin_image(engine, image, name)

    def write(self, pin: BasePin) -> None:
        stored = self.stored()
        earlier = stored.get(pin.image)
        # A copy that came through `docker save` has lost its digest, and is still the pinned image.
        if earlier == pin or (earlier and earlier.id == pin.id and not pin.digest):
            return
        stored[pin.image] = pin
        path = self.locker.write_pins([stored[name] for name in sorted(stored)])
        self.locker.site.progress.note(f"Wrote {path}: {pin.image} is pinned at {pin.identity}")

    def images(self, engine: Engine) -> dict[str, Image]:
        """Each image that has a pin, at that pin."""
        return {
            name: image_at_pin(engine, self.locker, pin, self.platforms[name], "base")
            for name, pin in self.stored().items()
        }


def pinned_base(engine: Engine, locker: Locker) -> Image:
    """A vendor's base at its pin. With no pin, it is what its name means now."""
    device = locker.device
    name = device.base_image(locker.platform)
    platform = str(locker.platform)
    pin = locker.base_pin() if needs_pin(name) and not device.base_given else None
    if pin is None:
        return base_by_name(engine, locker)
    return _of_platform(image_at_pin(engine, locker, pin, platform, "base"), name, platform)


def base_by_name(engine: Engine, locker: Locker) -> Image:
    """What the name of a vendor's base means now, whatever is pinned."""
    name = locker.device.base_image(locker.platform)
    platform = str(locker.platform)
    return _of_platform(_find_image(engine, locker, name, platform), name, platform)


def _of_platform(image: Image, name: str, platform: str) -> Image:
    if image.platform != platform:
        raise BuildError(
            f"The base {name} is for {image.platform}, but the image is to be for {platform}.",
            f"Supply a base for {platform} with --base-image, or give --platform {image.platform}.",
        )
    return image


def pull_again(engine: Engine, name: str, platform: str) -> None:
    """An image that came from no registry need not be in one."""
    local = engine.local(name, platform)
    try:
        pull_image(engine, name, platform)
    except UnavailableError:
        if local is None or pin_of(engine, local, name):
            raise


def pin_image(engine: Engine, image: Image, name: str) -> BasePin:
    """An image that no registry has is pinned by its configuration's digest alone."""
    return pin_of(engine, image, name) or BasePin(image=name, id=config_digest(engine, image))


def pin_of(engine: Engine, image: Image, reference: str) -> BasePin | None:
    """A pin that can be pulled again: its digest is from that repository, or from its mirror."""
    homes = {_repository_of(engine.site.settings.pull_reference(reference)), _repository_of(reference)}
    homes |= {home.removeprefix("docker.io/").removeprefix("library/") for home in homes}
    for name in registry_digests(engine, image):
        if _repository_of(name) in homes:
            return BasePin(image=reference, digest=name.partition("@")[2], id=config_digest(engine, image))
    return None


def image_at_pin(engine: Engine, locker: Locker, pin: BasePin, platform: str, upgraded_as: str) -> Image:
    if not pin.digest:
        image = _find_image(engine, locker, pin.image, platform)
        refuse_another_image(engine, locker, pin, image)
        return image
    tagged = engine.local(pin.image, platform)
    if tagged and is_at_pin(engine, tagged, pin):
        return tagged
    try:
        return _find_image(engine, locker, name_at_pin(pin), platform)
    except MissingBaseError as error:
        command = f"lock --device {locker.device.name} --upgrade-package {upgraded_as}"
        problem = f"{error.problem}\nThat digest is pinned; `{command}` pins what {pin.image} is now."
        raise MissingBaseError(problem, error.remedy) from None


def name_at_pin(pin: BasePin) -> str:
    return f"{_repository_of(pin.image)}@{pin.digest}"


def is_at_pin(engine: Engine, image: Image, pin: BasePin) -> bool:
    return image.id in (pin.id, pin.digest) or config_digest(engine, image) == pin.id


def refuse_another_image(engine: Engine, locker: Locker, pin: BasePin, image: Image) -> None:
    if not is_at_pin(engine, image, pin):
        raise UsageError(
            f"{pin.image} is pinned at {pin.id}, but here it is {config_digest(engine, image)}. "
            "No registry is known to have the pinned image.",
            f"Load the pinned image under that name. To take this one, run `lock --device {locker.device.name}` "
            "and commit the result.",
        )


def loaded_tag(image_id: str) -> str:
    """For an image that came with no tag."""
    return f"vllm-kiln/loaded:{image_id[7:19]}"


def _repository_of(reference: str) -> str:
    folders, slash, last = reference.partition("@")[0].rpartition("/")
    return folders + slash + last.partition(":")[0]


def _ask_registry(engine: Engine, name: str, platform: str) -> BasePin:
    """This reads a few kilobytes, where a pull may take many gigabytes."""
    source = engine.site.settings.pull_reference(name)
    reference = parse_reference(source if "/" in source else f"library/{source}")
    architecture = parse_platform(platform).architecture
    try:
        repository = Repository(reference, engine.site)
        whole = repository.manifest(reference.tag or "latest")
        for manifest in repository.images_of(whole):
            if repository.image_config(manifest).architecture == architecture:
                return BasePin(image=name, digest=whole.digest, id=manifest.config_digest)
    except PublishError as error:
        remedy = f"{error.remedy}\nIf `docker pull {source}` works, run that first."
        raise UnavailableError(error.problem, remedy.strip()) from None
    raise UnavailableError(f"{source} has no image for {platform}.", "Give another --platform.")


def _is_archive(locker: Locker, name: str) -> bool:
    if locker.device.spec.base.dockerfile:
        return False
    return name.endswith(_ARCHIVE_SUFFIXES) or os.path.isfile(name)


def _may_be_in_a_registry(locker: Locker, name: str) -> bool:
    base = locker.device.spec.base
    return bool(base.dockerfile) or (base.pull and not _is_archive(locker, name))


def _find_image(engine: Engine, locker: Locker, reference: str, platform: str) -> Image:
    if _is_archive(locker, reference):
        return _load_archive(engine, Path(reference).expanduser())
    if found := engine.local(reference, platform):
        is_id = found.id.removeprefix("sha256:").startswith(reference.removeprefix("sha256:"))
        if is_id:  # BuildKit takes no id in FROM.
            return replace(found, reference=engine.tag(found.id, loaded_tag(found.id)))
        return found
    if not _may_be_in_a_registry(locker, reference):
        raise MissingBaseError(f"{reference} is not on this engine, and no registry has it.")
    try:
        return pull_image(engine, reference, platform)
    except UnavailableError as error:
        raise MissingBaseError(error.problem, error.remedy) from None


def _load_archive(engine: Engine, path: Path) -> Image:
    if not path.is_file():
        problem = f"--base-image {path}: there is no such file."
        raise UnavailableError(problem, "Give the file that the vendor sent.")
    # The tag remembers the file, so that its gigabytes are read once.
    status = path.stat()
    version = value_sha256([str(path.resolve()), status.st_size, status.st_mtime_ns])[:12]
    tag = f"vllm-kiln/loaded:{version}"
    if image := engine.find(tag):
        return image
    with engine.site.progress.step(f"Load {path.name}", "base"):
        image = load_base(engine, path)
    return replace(image, reference=engine.tag(image.id, tag))
