"""What may leave this machine at all."""

from __future__ import annotations

from dataclasses import dataclass

import docker

from vllm_kiln.engine.client import Image, find_image
from vllm_kiln.errors import PublishError
from vllm_kiln.evidence import ImageEvidence, LayerSize, failures, level_of
from vllm_kiln.image_manifest import Manifest, read_manifest
from vllm_kiln.standing import known_records, last_build, standing

_AGAIN = "Mend it and build again, or pass the same test with `smoke --image`. No flag overrides this."


@dataclass(frozen=True)
class Proved:
    image: Image
    manifest: Manifest
    evidence: ImageEvidence
    layers: list[LayerSize]
    """For the report only: how they changed differs from run to run, and attached evidence must not."""


def last_built(device: str) -> ImageEvidence:
    if evidence := last_build(device):
        return evidence
    if last_build(device, rehearsal=True):
        raise rehearsal_error(f"The only build of {device} here")
    raise PublishError(
        f"{device} has not been built and tested on this machine.",
        f"Run `build --device {device}` first, or give `publish` the --report of its `build` or `smoke`.",
    )


def admitted(client: docker.DockerClient, claim: ImageEvidence, *, redistributes: bool) -> Proved:
    """Find the image by its id. This machine's own records of it outrank a report, which anyone can edit."""
    records = known_records(claim.id) if claim.id else []
    if claim.evidence == "none" or failures(claim.checks):  # A report can only count against.
        records.append(claim.model_copy(update={"evidence": "none"}))
    evidence = standing(records) or claim
    refuse_unproved(claim if claim.rehearsal else evidence, claim.image or claim.device)
    image = find_image(client, claim.id)
    if image is None:
        raise PublishError(
            f"The tested image {claim.image} ({claim.id[:19]}) is not on this engine.",
            f"Build {claim.device} again, or `docker load` that image.",
        )
    manifest = read_manifest(client, image)
    if manifest.rehearsal:
        raise rehearsal_error(claim.image)
    if manifest.device != claim.device:
        raise PublishError(f"{claim.image} is an image of {manifest.device}, not of {claim.device}.")
    if not manifest.spec.publish.redistributable and not redistributes:
        raise redistribution_error(claim.device)
    facts = {**manifest.release_facts, "image": claim.image, "inputs": claim.inputs, "reused": False}
    return Proved(
        image, manifest, evidence.unpublished().model_copy(update=facts | {"layers": []}), claim.layers
    )


def refuse_unproved(evidence: ImageEvidence, name: str) -> None:
    if evidence.rehearsal:
        raise rehearsal_error(name)
    if failed := failures(evidence.checks):
        listed = "\n".join(f"  {check.name}: {check.detail}" for check in failed)
        raise PublishError(
            f"{name} failed these checks on {evidence.time:%Y-%m-%d %H:%M} UTC:\n{listed}", _AGAIN
        )
    borne_out = level_of(evidence.checks, evidence.checks, "device" if evidence.accelerator else "cpu")
    if evidence.evidence == "none" or evidence.evidence != borne_out:
        raise PublishError(
            f"The checks of {name} do not bear out any `{evidence.evidence}` evidence.", _AGAIN
        )


def rehearsal_error(name: str) -> PublishError:
    return PublishError(
        f"{name} is a rehearsal, which is never published or exported: it is not the vendor's stack.",
        "Build on the vendor's base, without --rehearse.",
    )


def redistribution_error(device: str) -> PublishError:
    return PublishError(
        f"The base of {device} may not be passed on freely (publish.redistributable = false).",
        "If your licence from its vendor allows this destination, give --allow-redistribution.",
    )
