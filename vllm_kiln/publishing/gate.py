"""Decide which images may be published or exported."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from vllm_kiln.building.manifest import LOCK_FILE, Manifest, read_manifest
from vllm_kiln.devices.device import Device
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.containers import read_image_file
from vllm_kiln.errors import PublishError
from vllm_kiln.evidence.acceptances import comparison_error
from vllm_kiln.evidence.records import BuildRun, Evidence, LayerSize, Level
from vllm_kiln.evidence.rules import is_failure, may_be_released
from vllm_kiln.proving.history import History
from vllm_kiln.publishing.provenance import statement
from vllm_kiln.publishing.refusals import rehearsal_error
from vllm_kiln.publishing.sbom import full_sbom_of


@dataclass
class Proved:
    """An image on the engine whose evidence allows it to be published or exported."""

    image: Image
    manifest: Manifest
    evidence: Evidence
    layers: list[LayerSize]
    """For the report only: how they changed differs from run to run, and attached evidence must not."""

    run: BuildRun | None
    """For the provenance only, for the same reason."""
    engine: Engine

    @cached_property
    def sbom(self) -> bytes:
        return full_sbom_of(self.engine, self.image)

    def provenance(self, digest: str) -> bytes:
        lock = read_image_file(self.engine, self.image.id, LOCK_FILE)
        lock_sha256 = hashlib.sha256(lock).hexdigest() if lock else ""
        return statement(digest, self.manifest, self.image.labels, self.image.platform, self.run, lock_sha256)


def admit_image(
    engine: Engine,
    claim: Evidence,
    *,
    redistributes: bool,
    waiver: str | None = None,
    attached: Sequence[Evidence] = (),
) -> Proved:
    """Find the image by its id. `attached` are the records that a registry has of it."""
    name = claim.image or claim.device
    if claim.rehearsal:
        raise rehearsal_error(name)
    history = History(engine.site.cache)
    # Anyone can edit a report. So where there are other records, it can only count against the image.
    records = list(attached)
    if is_failure(claim) or history.verdict(claim.id, also=attached).best is None:
        records.append(claim.unaccepted())
    evidence = history.verdict(claim.id, also=records, waiver=waiver).evidence(name)
    image = engine.find(claim.id)
    if image is None:
        raise PublishError(
            f"The tested image {claim.image} ({claim.id[:19]}) is not on this engine.",
            f"Build {claim.device} again, or `docker load` that image.",
        )
    manifest = read_manifest(engine, image)
    if manifest.rehearsal:
        raise rehearsal_error(claim.image)
    if manifest.device != claim.device:
        raise PublishError(f"{claim.image} is an image of {manifest.device}, not of {claim.device}.")
    check_licence(claim.device, manifest.spec.publish.redistributable or redistributes)
    facts = {**manifest.release_facts, "image": claim.image, "inputs": claim.inputs, "source": claim.source}
    scan = claim.scan if attached else None
    evidence = evidence.unpublished().but(
        **facts, reused=False, layers=[], run=None, has_provenance=True, scan=scan
    )
    return Proved(image, manifest, evidence, claim.layers, claim.run, engine)


def check_licence(device: str, may_be_passed_on: bool) -> None:
    if not may_be_passed_on:
        raise PublishError(
            f"The base of {device} may not be passed on freely (publish.redistributable = false).",
            "If your licence from its vendor allows this destination, give --allow-redistribution.",
        )


def last_built(engine: Engine, device: Device) -> Evidence:
    """The last build of that device file."""
    history = History(engine.site.cache)
    build = history.last_build(device)
    if build is None and history.last_build(device, rehearsal=True):
        raise rehearsal_error(f"The only build of {device.name} here")
    if build is None:
        raise PublishError(
            f"{device.name} has not been built and tested on this machine from {device.file}.",
            f"Run `build --device {device.name}` first, or give `publish` the --report of its `build` or `smoke`.",
        )
    return build.evidence


def accepted_for_export(evidence: Evidence, accepts: Level | None) -> Evidence:
    """An archive is ready to run and has no tag that could mark a candidate, so it must qualify as a release."""
    for comparison in evidence.comparisons:
        if error := comparison_error(comparison, is_gate=True):
            raise PublishError(error.problem, "If the change is intended, give --accept-change to `build`.")
    if may_be_released(evidence):
        return evidence
    if accepts and evidence.reaches(accepts):
        return evidence.but(accepted=True)
    where = " on a machine with the accelerator" if evidence.top_evidence == "device" else ""
    raise PublishError(
        f"{evidence.device} has `{evidence.evidence}` evidence, and an archive needs `{evidence.top_evidence}`.",
        f"Run `smoke --image {evidence.image}`{where}. "
        f"Or accept the lower level, on record: --accept-evidence {evidence.evidence}",
    )
