"""Read an image back from a registry, with its evidence and SBOM, and refuse whatever does not match."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from pydantic import ValidationError

from vllm_kiln._util.tables import first_problem
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.transfers import pull_image
from vllm_kiln.errors import PublishError, UnavailableError
from vllm_kiln.evidence.records import Evidence, now
from vllm_kiln.evidence.rules import Verdict, is_failure, judge, may_be_released, waive
from vllm_kiln.oci.manifests import OciManifest
from vllm_kiln.proving.history import History
from vllm_kiln.publishing import attestations, provenance
from vllm_kiln.publishing.gate import rehearsal_error
from vllm_kiln.publishing.signing import Signer, Trust, served
from vllm_kiln.publishing.tags import Tags, looks_like_a_release
from vllm_kiln.registry.attachments import attach, attached
from vllm_kiln.registry.documents import Kind, content_of
from vllm_kiln.registry.references import Reference
from vllm_kiln.registry.repository import Repository
from vllm_kiln.scanning.documents import openvex

EVIDENCE = Kind("application/vnd.vllm-kiln.evidence.v1+json", "evidence.json")
SBOM = Kind("application/vnd.cyclonedx+json", "sbom.cdx.json")
PROVENANCE = Kind(
    "application/vnd.in-toto+json", "provenance.json", {"in-toto.io/predicate-type": provenance.PREDICATE}
)
VEX = Kind("application/vnd.openvex+json", "openvex.json")
SBOM_IMAGE_ID = "vllm-kiln:image-id"
MISMATCH = "Do not use this image. Build and publish it again."


@dataclass(frozen=True)
class Published:
    repository: Repository
    manifest: OciManifest
    platform: str
    sbom_digest: str
    trusted: Mapping[str, Evidence]
    """By the digest of the attachment."""
    failures: tuple[Evidence, ...]
    provenance: Mapping[str, bytes] = field(default_factory=dict)
    """By digest too. Each build that gave this very image has one."""
    vex_digests: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.repository.name}@{self.manifest.digest}"

    @cached_property
    def verdict(self) -> Verdict:
        return judge(self.trusted.values(), self.failures)

    @property
    def evidence(self) -> Evidence:
        """A held image has none, and raises."""
        return self.verdict.evidence(self.name)

    def sbom(self) -> bytes:
        return content_of(self.repository, self.repository.manifest(self.sbom_digest))

    def with_record(self, record: Evidence, signer: Signer | None) -> Published:
        """Attach a record that this run made."""
        digest = attach_evidence(self.repository, self.manifest, record)
        served(self.repository, digest, signer)
        return replace(self, trusted={**self.trusted, digest: record})

    def cleared(self, waiver: str | None, signer: Signer | None) -> Published:
        """Raise if the registry or this machine knows of a failure that is not waived now."""
        ids = (self.manifest.config_digest, self.manifest.digest)
        here = History(self.repository.site.cache).verdict(*ids, also=self.trusted.values())
        verdict = judge(self.trusted.values(), [*self.failures, *here.unanswered], here.damaged)
        if waiver and (record := waive(verdict, waiver, now())):
            return self.with_record(record, signer).cleared(None, signer)
        verdict.evidence(self.name)
        return self

    def sign(self, signer: Signer) -> list[str]:
        """The documents too, or anyone who can push could attach better evidence to a signed image."""
        signer.sign(self.repository, [self.sbom_digest, *self.trusted, *self.provenance, *self.vex_digests])
        return signer.sign_image(self.repository, self.manifest, statements_about(self.manifest, [self]))


def statements_about(subject: OciManifest, images: Sequence[Published]) -> list[attestations.Statement]:
    """What to attest for an image, or for the index of several. A cluster looks only at the digest of the tag."""
    sboms = [image.sbom() for image in images]
    statements = []
    if all(image.vex_digests for image in images):
        # Made anew, since an attached VEX names one platform's digest, or in an old release no image at all.
        name = f"{images[0].repository.name}@{subject.digest}"
        documents = [
            openvex(sbom, name, image.evidence.scan) for image, sbom in zip(images, sboms, strict=True)
        ]
        fixes = attestations.of_fixes(subject.digest, documents)
        statements += [fixes] if fixes else []
    for image in images:
        statements += [attestations.of_provenance(subject.digest, each) for each in image.provenance.values()]
    return statements + [attestations.of_sbom(subject.digest, sbom) for sbom in sboms]


def evidence_document(evidence: Evidence) -> bytes:
    return evidence.unpublished().model_dump_json(indent=2).encode() + b"\n"


def attach_evidence(repository: Repository, manifest: OciManifest, evidence: Evidence) -> str:
    if not manifest.is_image(evidence.id):
        raise PublishError(f"{repository.name}@{manifest.digest} is not the tested image {evidence.id}.")
    # A failure must be found even on a day when the referrers API refuses to answer.
    content, is_vital = evidence_document(evidence), is_failure(evidence)
    return attach(repository, manifest, EVIDENCE, content, evidence.time, always_tagged=is_vital)


def parse_evidence(content: bytes, name: str) -> Evidence:
    try:
        return Evidence.model_validate_json(content)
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
    records, sboms, statements, vex = {}, {}, {}, []
    for kind, digest, content in attached(repository, manifest, EVIDENCE, SBOM, PROVENANCE, VEX):
        if kind == EVIDENCE:
            records[digest] = parse_evidence(content, f"{digest} of {name}")
        elif kind == SBOM and (image_id := sbom_image_id(content)):
            sboms[digest] = image_id
        elif kind == PROVENANCE and provenance.is_ours(content):
            statements[digest] = content
        elif kind == VEX:
            vex.append(digest)
    if not records:
        raise PublishError(
            f"{name} has no evidence attached.",
            "Publish it with `publish` or `build --push`, or test it with `smoke --attach`.",
        )
    labels = config.config.labels
    if labels.get("io.vllm-kiln.rehearsal") == "true" or any(it.rehearsal for it in records.values()):
        raise rehearsal_error(name)
    for record in records.values():
        device = labels.get("io.vllm-kiln.device") if record.built_by_kiln else record.device
        claimed, actual = (record.device, record.platform), (device, str(config))
        if not manifest.is_image(record.id) or claimed != actual:
            about = f"{record.device} for {record.platform}, {record.id}"
            raise PublishError(f"{name} carries evidence of another image: {about}.", MISMATCH)
    if not all(map(manifest.is_image, sboms.values())):
        raise PublishError(f"{name} carries the SBOM of another image.", MISMATCH)
    for statement in statements.values():
        provenance.check(statement, {manifest.digest}, labels, name)
    failures = tuple(filter(is_failure, records.values()))
    passes = {digest: record for digest, record in records.items() if not is_failure(record)}
    if trust:
        trust.require(repository, manifest.digest)
        passes = {digest: record for digest, record in passes.items() if trust.accepts(repository, digest)}
        statements = {digest: it for digest, it in statements.items() if trust.accepts(repository, digest)}
        vex = [digest for digest in vex if trust.accepts(repository, digest)]
    sbom = next((it for it in reversed(sboms) if not trust or trust.accepts(repository, it)), "")
    has_provenance = statements or not any(record.has_provenance for record in passes.values())
    for what, is_there in {
        "SBOM": sbom,
        "evidence": passes or failures,
        "provenance": has_provenance,
    }.items():
        if not is_there:
            problem = f"{name} has no {'signed ' if trust else ''}{what} attached."
            raise PublishError(problem, "Run its `publish` again, to the end.")
    return Published(repository, manifest, str(config), sbom, passes, failures, statements, tuple(vex))


def verify(
    repository: Repository, reference: Reference, trust: Trust | None
) -> tuple[OciManifest, list[Published]]:
    """Whether an image is held shows when its `evidence` is asked for."""
    name, whole = f"{repository.name}:{reference.tag}", repository.manifest(reference.digest or reference.tag)
    if reference.tag and (tagged := repository.manifest(reference.tag).digest) != whole.digest:
        raise PublishError(f"{name} is {tagged}, not {whole.digest}.", "Give the tag or the digest alone.")
    images = [read_published(repository, manifest, trust) for manifest in repository.images_of(whole)]
    if whole.is_index:
        _check_index(whole, images)
        if trust:
            trust.require(repository, whole.digest)
    for image in images:
        for layer in image.manifest.contents.layers:
            if not repository.has_blob(layer.digest):
                raise PublishError(f"{image.name} has lost its layer {layer.digest}.", MISMATCH)
        if looks_like_a_release(reference.tag) and image.verdict.best and image.verdict.best.built_by_kiln:
            _check_release(name, reference.tag, image.verdict.best)
    return whole, images


def _check_index(index: OciManifest, images: list[Published]) -> None:
    listed = [str(entry.platform) for entry in index.contents.images]
    if not images or listed != [image.platform for image in images]:
        raise PublishError(f"The index {index.digest} does not hold the platforms that it lists.", MISMATCH)


def _check_release(name: str, tag: str, evidence: Evidence) -> None:
    if not Tags(evidence.device, evidence.vllm_version).names_a_release(tag):
        raise PublishError(f"{name} holds {evidence.device} with vLLM {evidence.vllm_version}.", MISMATCH)
    if not may_be_released(evidence):
        raise PublishError(
            f"{name} is a release tag, but has `{evidence.evidence}` evidence and needs `{evidence.top_evidence}`.",
            "Nobody accepted that on record, so the tag was set by hand.",
        )


def image_for(repository: Repository, reference: Reference, platform: str) -> OciManifest:
    whole = repository.manifest(reference.digest or reference.tag)
    offered = {str(repository.image_config(manifest)): manifest for manifest in repository.images_of(whole)}
    if platform not in offered:
        raise UnavailableError(
            f"{repository.name}@{whole.digest} is for {', '.join(offered)}, not for {platform}.",
            "Run this on a machine of that platform.",
        )
    return offered[platform]


def fetch_published(
    engine: Engine, repository: Repository, reference: Reference, platform: str = ""
) -> tuple[OciManifest, Image]:
    """Get the very image that the registry holds under that name. The engine's copy of a tag may be stale."""
    platform = platform or engine.platform
    manifest = image_for(repository, reference, platform)
    name = f"{repository.name}@{manifest.digest}"
    image = engine.find(manifest.config_digest) or engine.find(name)
    image = image or pull_image(engine, name, platform, repository.transport.login)
    return manifest, replace(image, reference=name)
