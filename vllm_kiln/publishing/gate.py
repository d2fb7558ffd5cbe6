"""What may leave this machine at all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import docker

from vllm_kiln.engine.client import Image, find_image
from vllm_kiln.errors import PublishError
from vllm_kiln.evidence import ImageEvidence, LayerSize
from vllm_kiln.evidence_rules import is_failure
from vllm_kiln.image_manifest import Manifest, read_manifest
from vllm_kiln.local_records import local_verdict, remember_waiver


@dataclass(frozen=True)
class Proved:
    image: Image
    manifest: Manifest
    evidence: ImageEvidence
    layers: list[LayerSize]
    """For the report only: how they changed differs from run to run, and attached evidence must not."""


def admitted(
    client: docker.DockerClient,
    claim: ImageEvidence,
    *,
    redistributes: bool,
    waiver: str | None = None,
    attached: Sequence[ImageEvidence] = (),
) -> Proved:
    """Find the image by its id. `attached` are the records that a registry holds of it."""
    name = claim.image or claim.device
    if claim.rehearsal:
        raise rehearsal_error(name)
    known = local_verdict(claim.id, also=attached)
    # Anyone can edit a report. So where there are other records, it can only count against the image.
    counts = is_failure(claim) or known.best is None
    also = [*attached, *([claim.unaccepted()] if counts else [])]
    remember_waiver(local_verdict(claim.id, also=also), waiver)
    evidence = local_verdict(claim.id, also=also).evidence(name)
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
