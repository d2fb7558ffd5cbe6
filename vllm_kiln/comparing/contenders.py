"""The two images of a comparison, each with the model and the flags that it is served with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from vllm_kiln._util.masking import redact_arguments
from vllm_kiln.building.manifest import Manifest
from vllm_kiln.devices.device import Device
from vllm_kiln.downloads.models import Model
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.loading import config_digest
from vllm_kiln.engine.machine import machine_of
from vllm_kiln.errors import UnavailableError
from vllm_kiln.evidence.comparisons import Side
from vllm_kiln.host.machine import Machine
from vllm_kiln.proving.injecting import Injection, manifest_and_injection
from vllm_kiln.proving.own_entrypoint import own_flags
from vllm_kiln.proving.placement import Placement, SmokeOptions, place
from vllm_kiln.proving.setup import SmokeSetup, model_in_image

Role = Literal["old", "new"]


@dataclass(frozen=True)
class Contender:
    role: Role
    image: Image
    manifest: Manifest
    injection: Injection
    options: SmokeOptions
    machine: Machine
    placement: Placement

    @property
    def smoke_model(self) -> str:
        return self.placement.own_model(self.manifest)

    def setup_in_image(self, engine: Engine, model: str) -> SmokeSetup | None:
        """None unless the image has that model inside. An empty name means its own."""
        found = model_in_image(engine, self.image.id, self.manifest, self.injection, model)
        return replace(self.setup_with(found[0]), traits_in_image=found[1]) if found else None

    def setup_with(self, model: Model) -> SmokeSetup:
        manifest = self.manifest
        if model.name != self.smoke_model.partition("@")[0]:
            # The smoke test's arguments were written for its small model. Production does not have them.
            manifest = manifest.with_arguments(serve=manifest.spec.serve.args, smoke=())
        return SmokeSetup(self.image.id, manifest, model, self.options, self.placement, self.injection)

    def side(self, engine: Engine, setup: SmokeSetup) -> Side:
        _, _, digest = self.image.reference.partition("@")
        return Side(
            image=self.image.reference,
            id=config_digest(engine, self.image),
            digest=digest,
            vllm_version=self.manifest.spec.vllm.version,
            model=setup.model.name,
            serve_flags=redact_arguments(setup.all_arguments),
        )


def contender(
    engine: Engine, role: Role, image: Image, options: SmokeOptions, device: Device | None
) -> Contender:
    """`device` says how an image that we did not build reaches its accelerator."""
    if image.platform != engine.platform:
        raise UnavailableError(
            f"{image.reference} is for {image.platform}, and this engine runs {engine.platform}.",
            "Compare on a machine of that platform. An emulator's speed says nothing about an image.",
        )
    manifest, injection = manifest_and_injection(engine, image, device)
    flags = own_flags(engine, image, injection) if manifest.lent else None
    if flags is not None:
        injection = replace(injection, uses_own_entrypoint=bool(image.config.get("Entrypoint")))
        options = _with_flags_first(options, flags)
    machine = machine_of(engine, image, manifest.spec.hardware)
    return Contender(role, image, manifest, injection, options, machine, place(manifest, options, machine))


def _with_flags_first(options: SmokeOptions, flags: Sequence[str]) -> SmokeOptions:
    return options.model_copy(update={"vllm_arguments": (*flags, *options.vllm_arguments)})
