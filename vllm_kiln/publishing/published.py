"""Read an image back from a registry, with its evidence and SBOM, and refuse whatever does not match."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from pydantic import ValidationError

from vllm_kiln.errors import PublishError
from vllm_kiln.evidence import ImageEvidence, first_problem, now
from vllm_kiln.evidence_rules import Verdict, is_failure, judge, waive
from vllm_kiln.local_records import local_verdict
from vllm_kiln.publishing.gate import rehearsal_error
from vllm_kiln.publishing.signing import Signer, Trust
from vllm_kiln.registry.attachments import Kind, attach, attached
from vllm_kiln.registry.repository import OciManifest, Repository

EVIDENCE = Kind("application/vnd.vllm-kiln.evidence.v1+json", "evidence.json")
SBOM = Kind("application/vnd.cyclonedx+json", "sbom.cdx.json")
SBOM_IMAGE_ID = "vllm-kiln:image-id"
MISMATCH = "Do not use this image. Build and publish it again."


@dataclass(frozen=True)
class Published:
    repository: Repository
    manifest: OciManifest
    platform: str
    sbom_digest: str
    trusted: Mapping[str, ImageEvidence]
    """By the digest of the attachment."""
    failures: tuple[ImageEvidence, ...]

    @property
    def name(self) -> str:
        return f"{self.repository.name}@{self.manifest.digest}"

    @cached_property
    def verdict(self) -> Verdict:
        return judge(self.trusted.values(), self.failures)

    @property
    def evidence(self) -> ImageEvidence:
        """A held image has none, and raises."""
        return self.verdict.evidence(self.name)

    def amended(self, record: ImageEvidence) -> Published:
        """Attach a record that this run made."""
        digest = attach_evidence(self.repository, self.manifest, record)
        return replace(self, trusted={**self.trusted, digest: record})

    def cleared(self, waiver: str | None) -> Published:
        """Raise if the registry or this machine knows of a failure that is not waived now."""
        ids = (self.manifest.config_digest, self.manifest.digest)
        here = local_verdict(*ids, also=self.trusted.values())
        verdict = judge(self.trusted.values(), [*self.failures, *here.unanswered], here.damaged)
        if waiver and (record := waive(verdict, waiver, now())):
            return self.amended(record).cleared(None)
        verdict.evidence(self.name)
        return self

    def sign(self, signer: Signer) -> None:
        """The documents too, or anyone who can push could attach better evidence to a signed image."""
        signer.sign(self.repository, [self.manifest.digest, self.sbom_digest, *self.trusted])


def evidence_document(evidence: ImageEvidence) -> bytes:
    return evidence.unpublished().model_dump_json(indent=2).encode() + b"\n"


def attach_evidence(repository: Repository, manifest: OciManifest, evidence: ImageEvidence) -> str:
    if not manifest.is_image(evidence.id):
        raise PublishError(f"{repository.name}@{manifest.digest} is not the tested image {evidence.id}.")
    return attach(repository, manifest, EVIDENCE, evidence_document(evidence), evidence.time)


def parse_evidence(content: bytes, name: str) -> ImageEvidence:
    try:
        return ImageEvidence.model_validate_json(content)
    except ValidationError as error:
        problem = f"The evidence {name} cannot be read: {first_problem(error)}."
        raise PublishError(problem, "If a newer vllm-kiln wrote it, upgrade this one.") from None


def sbom_image_id(content: bytes) -> str:
    """Empty for another tool's SBOM, which may be attached as well."""
    try:
        properties = json.loads(content)["metadata"]["component"]["properties"]
        return next((str(entry["value"]) for entry in properties if entry["name"] == SBOM_IMAGE_ID), "")
    except (ValueError, LookupError, TypeError, RecursionError):
        return ""


def read_published(repository: Repository, manifest: OciManifest, trust: Trust | None = None) -> Published:
    """Without `trust`, every attached document is believed."""
    name, config = f"{repository.name}@{manifest.digest}", repository.image_config(manifest)
    records, sboms = {}, {}
    for each in attached(repository, manifest, (EVIDENCE, SBOM)):
        if each.kind == EVIDENCE:
            records[each.digest] = parse_evidence(each.content, f"{each.digest} of {name}")
        elif image_id := sbom_image_id(each.content):
            sboms[each.digest] = image_id
    if not records:
        raise PublishError(
            f"{name} has no evidence attached.", "Publish it with `publish` or `build --push`."
        )
    labels = config.config.labels
    if labels.get("io.vllm-kiln.rehearsal") == "true" or any(it.rehearsal for it in records.values()):
        raise rehearsal_error(name)
    for record in records.values():
        claimed, actual = (record.device, record.platform), (labels.get("io.vllm-kiln.device"), str(config))
        if not manifest.is_image(record.id) or claimed != actual:
            about = f"{record.device} for {record.platform}, {record.id}"
            raise PublishError(f"{name} carries evidence of another image: {about}.", MISMATCH)
    if not all(map(manifest.is_image, sboms.values())):
        raise PublishError(f"{name} carries the SBOM of another image.", MISMATCH)
    failures = tuple(filter(is_failure, records.values()))
    passes = {digest: record for digest, record in records.items() if not is_failure(record)}
    if trust:
        trust.require(repository, manifest.digest)
        passes = {digest: record for digest, record in passes.items() if trust.accepts(repository, digest)}
    sbom = next((it for it in reversed(sboms) if not trust or trust.accepts(repository, it)), "")
    if not (sbom and (passes or failures)):
        lacking = f"{'signed ' if trust else ''}{'evidence' if sbom else 'SBOM'}"
        raise PublishError(f"{name} has no {lacking} attached.", "Run its `publish` again, to the end.")
    return Published(repository, manifest, str(config), sbom, passes, failures)
