"""What may leave this machine at all."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.building.manifest import LOCK_FILE, Manifest, read_manifest
from vllm_kiln.devices.catalog import Device
from vllm_kiln.devices.variants import with_base_image, with_vllm_source
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.containers import read_image_file
from vllm_kiln.errors import KilnError, PublishError
from vllm_kiln.evidence.records import BuildRun, Evidence, LayerSize, Level
from vllm_kiln.evidence.rules import is_failure, may_be_released
from vllm_kiln.locking.device_locks import Locker
from vllm_kiln.planning.input_hash import current_input_hash
from vllm_kiln.planning.plan import plan_image
from vllm_kiln.proving.history import History, LastBuild
from vllm_kiln.proving.lending import manifest_and_loan
from vllm_kiln.publishing.provenance import statement
from vllm_kiln.scanning.syft import add_what_syft_finds, find_syft
from vllm_kiln.site.site import Site


@dataclass
class Proved:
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


def sbom_of(engine: Engine, image: Image, device: Device | None = None) -> bytes:
    from vllm_kiln.publishing.sbom import make_sbom  # Its library is slow to import.

    return make_sbom(engine, image, *manifest_and_loan(engine, image, device))


def full_sbom_of(engine: Engine, image: Image, device: Device | None = None) -> bytes:
    """With all that Syft finds too, where it is installed. A policy that is set later then has all that it needs."""
    sbom = sbom_of(engine, image, device)
    syft = find_syft(engine.site)
    if syft is None:
        return sbom
    document = json.loads(sbom)
    add_what_syft_finds(document, engine, image, syft)
    return json.dumps(document, indent=1).encode() + b"\n"


def admitted(
    engine: Engine,
    claim: Evidence,
    *,
    redistributes: bool,
    waiver: str | None = None,
    attached: Sequence[Evidence] = (),
) -> Proved:
    """Find the image by its id. `attached` are the records that a registry holds of it."""
    name = claim.image or claim.device
    if claim.rehearsal:
        raise rehearsal_error(name)
    history = History(engine.site.cache)
    # Anyone can edit a report. So where there are other records, it can only count against the image.
    counts = is_failure(claim) or history.verdict(claim.id, also=attached).best is None
    also = [*attached, *([claim.unaccepted()] if counts else [])]
    evidence = history.verdict(claim.id, also=also, waiver=waiver).evidence(name)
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
    evidence = evidence.unpublished().but(**facts, reused=False, layers=[], run=None, has_provenance=True)
    return Proved(
        image, manifest, evidence.but(scan=claim.scan if attached else None), claim.layers, claim.run, engine
    )


def rehearsal_error(name: str) -> PublishError:
    return PublishError(
        f"{name} is a rehearsal, which is never published or exported: it is not the vendor's stack.",
        "Build on the vendor's base, without --rehearse.",
    )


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


def check_current(engine: Engine, claim: Evidence, device: Device) -> None:
    if has_changed_since(engine, claim, device):
        raise PublishError(
            f"The inputs of {device.name} have changed since {claim.image} was built, so it lacks the changes.",
            f"Run `build --device {device.name}` again, or undo the changes. "
            "To go back to an earlier release, give its tag to `promote`.\n"
            f"If only vllm-kiln was upgraded, run `smoke --image {claim.image} --report FILE`, "
            "and give `publish` that --report.",
        )


def accepted_for_export(evidence: Evidence, accepts: Level | None) -> Evidence:
    """An archive is ready to run and has no tag that could mark a candidate, so it must qualify as a release."""
    if may_be_released(evidence):
        return evidence
    if accepts and evidence.reaches(accepts):
        return evidence.but(accepted=True)
    where = " on a machine with the card" if evidence.top_evidence == "device" else ""
    raise PublishError(
        f"{evidence.device} has `{evidence.evidence}` evidence, and an archive needs `{evidence.top_evidence}`.",
        f"Run `smoke --image {evidence.image}`{where}. "
        f"Or accept the lower level, on record: --accept-evidence {evidence.evidence}",
    )


def is_current(device: Device, build: LastBuild, site: Site) -> bool:
    """Whether a build would still be given the same inputs."""
    try:
        platform = parse_platform(build.evidence.platform)
        device = with_vllm_source(device, build.vllm_source) if build.vllm_source else device
        device = with_base_image(device, build.base_image) if build.base_image else device
        device = replace(device, source_pin=build.source_pin) if build.source_pin else device
        device = Locker(device, platform, site).with_local_source()
        return current_input_hash(plan_image(device, platform).inputs, site) == build.inputs
    except KilnError:  # They could be read when it was built.
        return False
