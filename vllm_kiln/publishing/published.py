"""Read an image back from a registry, with its evidence and SBOM, and refuse whatever does not match."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from pydantic import ValidationError

from vllm_kiln.errors import PublishError
from vllm_kiln.evidence import ImageEvidence, first_problem
from vllm_kiln.publishing.gate import refuse_unproved, rehearsal_error
from vllm_kiln.publishing.signing import Signer, Verifier
from vllm_kiln.registry.attachments import Attachment, Kind, attach, attached
from vllm_kiln.registry.repository import OciManifest, Repository, json_object
from vllm_kiln.standing import standing

EVIDENCE = Kind("application/vnd.vllm-kiln.evidence.v1+json", "evidence.json")
SBOM = Kind("application/vnd.cyclonedx+json", "sbom.cdx.json")
SBOM_IMAGE_ID = "vllm-kiln:image-id"
MISMATCH = "Do not use this image. Build and publish it again."


@dataclass(frozen=True)
class Published:
    name: str
    manifest: OciManifest
    platform: str
    records: Mapping[str, ImageEvidence]
    """By the digest of the attachment."""
    evidence: ImageEvidence
    sbom: Attachment

    @property
    def is_releasable(self) -> bool:
        accepted = any(record.accepted for record in self.records.values())
        return accepted or self.evidence.reaches(self.evidence.top_evidence)

    def sign(self, repository: Repository, signer: Signer) -> None:
        """The documents too, or anyone who can push could attach better evidence to a signed image."""
        relied_on = (d for d, record in self.records.items() if record.accepted or record is self.evidence)
        signer.sign(repository, [self.manifest.digest, self.sbom.digest, *relied_on])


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
        problem = f"The evidence of {name} cannot be read: {first_problem(error)}."
        raise PublishError(problem, "If a newer vllm-kiln wrote it, upgrade this one.") from None


def sbom_image_id(content: bytes, name: str) -> str:
    component = json_object(content, f"The SBOM of {name}").get("metadata", {}).get("component", {})
    return next(
        (str(p.get("value")) for p in component.get("properties", ()) if p.get("name") == SBOM_IMAGE_ID), ""
    )


def images_of(repository: Repository, manifest: OciManifest) -> list[OciManifest]:
    if not manifest.is_index:
        return [manifest]
    return [repository.manifest(entry["digest"]) for entry in manifest.document.get("manifests", ())]


def platform_of(repository: Repository, manifest: OciManifest) -> str:
    config = json_object(repository.blob(manifest.config_digest), f"The configuration of {manifest.digest}")
    return f"{config.get('os')}/{config.get('architecture')}"


def read_published(
    repository: Repository, manifest: OciManifest, verifier: Verifier | None = None
) -> Published:
    """Given a verifier, only signed documents count in an image's favour. A failure counts from anyone."""
    name = f"{repository.name}@{manifest.digest}"
    records = {
        each.digest: parse_evidence(each.content, name) for each in attached(repository, manifest, EVIDENCE)
    }
    if not records:
        raise PublishError(
            f"{name} has no evidence attached.", "Publish it with `publish` or `build --push`."
        )
    config = json_object(repository.blob(manifest.config_digest), f"The configuration of {name}")
    labels, platform = config.get("config", {}).get("Labels") or {}, platform_of(repository, manifest)
    if labels.get("io.vllm-kiln.rehearsal") == "true":
        raise rehearsal_error(name)
    for record in records.values():
        claimed, actual = (record.device, record.platform), (labels.get("io.vllm-kiln.device"), platform)
        if not manifest.is_image(record.id) or claimed != actual:
            about = f"{record.device} for {record.platform}, {record.id}"
            raise PublishError(f"{name} carries evidence of another image: {about}.", MISMATCH)
    sboms = attached(repository, manifest, SBOM)
    # Another tool's SBOM may be attached as well; it names no image id.
    sboms = [sbom for sbom in sboms if sbom_image_id(sbom.content, name)]
    if not all(manifest.is_image(sbom_image_id(sbom.content, name)) for sbom in sboms):
        raise PublishError(f"{name} carries the SBOM of another image.", MISMATCH)
    if verifier:
        verifier.require(repository, manifest.digest)
        records = {
            d: r for d, r in records.items() if r.evidence == "none" or verifier.accepts(repository, d)
        }
        sboms = [sbom for sbom in sboms if verifier.accepts(repository, sbom.digest)]
    evidence = standing(list(records.values()))
    if evidence is None or not sboms:
        lacking = f"{'signed ' if verifier else ''}{'SBOM' if evidence else 'evidence'}"
        raise PublishError(f"{name} has no {lacking} attached.", "Run its `publish` again, to the end.")
    refuse_unproved(evidence, name)
    return Published(name, manifest, platform, records, evidence, sboms[-1])
