"""Read an image back from a registry, with its evidence and SBOM, and refuse whatever does not match."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from vllm_kiln.devices.values import patch_id
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.transfers import pull_image
from vllm_kiln.errors import PublishError, UnavailableError
from vllm_kiln.evidence.records import Evidence, now
from vllm_kiln.evidence.rules import Verdict, is_failure, judge, may_be_released, waive
from vllm_kiln.oci.manifests import OciManifest
from vllm_kiln.proving.history import History
from vllm_kiln.publishing import attestations, provenance
from vllm_kiln.publishing.documents import (
    EVIDENCE,
    PROVENANCE,
    SBOM,
    VEX,
    evidence_document,
    parse_evidence,
    sbom_image_id,
)
from vllm_kiln.publishing.provenance import patches_in
from vllm_kiln.publishing.refusals import MISMATCH_REMEDY, rehearsal_error
from vllm_kiln.publishing.signing import Signer, Trust, served
from vllm_kiln.publishing.tags import Tags, looks_like_a_release
from vllm_kiln.registry.attachments import attach, attached
from vllm_kiln.registry.documents import content_of
from vllm_kiln.registry.references import Reference
from vllm_kiln.registry.repository import ImageConfig, Repository
from vllm_kiln.scanning.documents import openvex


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
    """By the digest of the attachment too. Each build that gave this very image has one."""
    vex_digests: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.repository.name}@{self.manifest.digest}"

    @cached_property
    def verdict(self) -> Verdict:
        return judge(self.trusted.values(), self.failures)

    @property
    def evidence(self) -> Evidence:
        """Raise if a failed test blocks the image."""
        return self.verdict.evidence(self.name)

    @property
    def patches(self) -> list[str]:
        """The provenance also names the built-in patches that the build skipped, because they are its inputs."""
        skipped = {name for record in self.trusted.values() for name in record.patches_skipped}
        listed = (patch_id(file) for content in self.provenance.values() for file in patches_in(content))
        return [name for name in dict.fromkeys(listed) if name not in skipped]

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
        record = waive(verdict, waiver, now()) if waiver else None
        if record:
            return self.with_record(record, signer).cleared(None, signer)
        verdict.evidence(self.name)
        return self

    def sign(self, signer: Signer) -> list[str]:
        """Sign the image's documents too, or anyone who can push could attach better evidence to a signed image."""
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
        if fixes:
            statements.append(fixes)
    for image in images:
        for content in image.provenance.values():
            statements.append(attestations.of_provenance(subject.digest, content))
    return statements + [attestations.of_sbom(subject.digest, sbom) for sbom in sboms]


def attach_evidence(repository: Repository, manifest: OciManifest, evidence: Evidence) -> str:
    if not manifest.is_image(evidence.id):
        raise PublishError(f"{repository.name}@{manifest.digest} is not the tested image {evidence.id}.")
    # A failure must be found even on a day when the referrers API refuses to answer.
    content = evidence_document(evidence)
    return attach(repository, manifest, EVIDENCE, content, evidence.time, always_tagged=is_failure(evidence))


@dataclass
class _Attached:
    """The documents that are attached to an image, by their digests."""

    records: dict[str, Evidence] = field(default_factory=dict)
    sbom_image_ids: dict[str, str] = field(default_factory=dict)
    statements: dict[str, bytes] = field(default_factory=dict)
    vex_digests: list[str] = field(default_factory=list)


def read_published(repository: Repository, manifest: OciManifest, trust: Trust | None = None) -> Published:
    """Without `trust`, every attached document is believed. A record of a failure is believed in any case."""
    name = f"{repository.name}@{manifest.digest}"
    config = repository.image_config(manifest)
    found = _read_attached(repository, manifest, name)
    _check_attached(found, manifest, config, name)
    if trust:
        trust.require(repository, manifest.digest)

    def is_believed(digest: str) -> bool:
        return trust is None or trust.accepts(repository, digest)

    def missing_error(what: str) -> PublishError:
        if trust:
            what = f"signed {what}"
        return PublishError(f"{name} has no {what} attached.", "Run its `publish` again, to the end.")

    failures = []
    passes = {}
    for digest, record in found.records.items():
        if is_failure(record):
            failures.append(record)
        elif is_believed(digest):
            passes[digest] = record
    statements = {digest: content for digest, content in found.statements.items() if is_believed(digest)}
    vex_digests = tuple(filter(is_believed, found.vex_digests))
    sbom_digest = next(filter(is_believed, reversed(found.sbom_image_ids)), "")
    if not sbom_digest:
        raise missing_error("SBOM")
    if not passes and not failures:
        raise missing_error("evidence")
    if not statements and any(record.has_provenance for record in passes.values()):
        raise missing_error("provenance")
    return Published(
        repository, manifest, str(config), sbom_digest, passes, tuple(failures), statements, vex_digests
    )


def _read_attached(repository: Repository, manifest: OciManifest, name: str) -> _Attached:
    """Another program's SBOM or provenance is left out."""
    found = _Attached()
    for kind, digest, content in attached(repository, manifest.digest, EVIDENCE, SBOM, PROVENANCE, VEX):
        if kind == EVIDENCE:
            found.records[digest] = parse_evidence(content, f"{digest} of {name}")
        elif kind == SBOM:
            image_id = sbom_image_id(content)
            if image_id:
                found.sbom_image_ids[digest] = image_id
        elif kind == PROVENANCE and provenance.is_ours(content):
            found.statements[digest] = content
        elif kind == VEX:
            found.vex_digests.append(digest)
    return found


def _check_attached(found: _Attached, manifest: OciManifest, config: ImageConfig, name: str) -> None:
    """There must be evidence, and every document must be about this image."""
    records = found.records.values()
    if not records:
        raise PublishError(
            f"{name} has no evidence attached.",
            "Publish it with `publish` or `build --push`, or test it with `smoke --attach`.",
        )
    labels = config.config.labels
    if labels.get("io.vllm-kiln.rehearsal") == "true" or any(record.rehearsal for record in records):
        raise rehearsal_error(name)
    for record in records:
        is_other_device = record.built_by_kiln and record.device != labels.get("io.vllm-kiln.device")
        if not manifest.is_image(record.id) or is_other_device or record.platform != str(config):
            about = f"{record.device} for {record.platform}, {record.id}"
            raise PublishError(f"{name} carries evidence of another image: {about}.", MISMATCH_REMEDY)
    if not all(map(manifest.is_image, found.sbom_image_ids.values())):
        raise PublishError(f"{name} carries the SBOM of another image.", MISMATCH_REMEDY)
    for statement in found.statements.values():
        provenance.check(statement, {manifest.digest}, labels, name)


def verify(
    repository: Repository, reference: Reference, trust: Trust | None
) -> tuple[OciManifest, list[Published]]:
    """Return the manifest or index, and its images. A blocked image raises only when its `evidence` is asked for."""
    name = f"{repository.name}:{reference.tag}"
    whole = repository.manifest(reference.digest or reference.tag)
    if reference.tag:
        tagged = repository.manifest(reference.tag).digest
        if tagged != whole.digest:
            raise PublishError(
                f"{name} is {tagged}, not {whole.digest}.", "Give the tag or the digest alone."
            )
    images = [read_published(repository, manifest, trust) for manifest in repository.images_of(whole)]
    if whole.is_index:
        _check_index(whole, images)
        if trust:
            trust.require(repository, whole.digest)
    for image in images:
        for layer in image.manifest.contents.layers:
            if not repository.has_blob(layer.digest):
                raise PublishError(f"{image.name} has lost its layer {layer.digest}.", MISMATCH_REMEDY)
        if looks_like_a_release(reference.tag) and image.verdict.best and image.verdict.best.built_by_kiln:
            _check_release(name, reference.tag, image.verdict.best)
    return whole, images


def _check_index(index: OciManifest, images: list[Published]) -> None:
    listed = [str(entry.platform) for entry in index.contents.images]
    if not images or listed != [image.platform for image in images]:
        raise PublishError(
            f"The index {index.digest} does not contain the platforms that it lists.", MISMATCH_REMEDY
        )


def _check_release(name: str, tag: str, evidence: Evidence) -> None:
    if not Tags(evidence.device, evidence.labelled_vllm).names_a_release(tag):
        raise PublishError(
            f"{name} contains {evidence.device} with vLLM {evidence.labelled_vllm}.", MISMATCH_REMEDY
        )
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
    """Get the very image that the registry has under that name. The engine's copy of a tag may be stale."""
    platform = platform or engine.platform
    manifest = image_for(repository, reference, platform)
    name = f"{repository.name}@{manifest.digest}"
    image = engine.find(manifest.config_digest) or engine.find(name)
    if image is None:
        image = pull_image(engine, name, platform, repository.transport.login)
    return manifest, replace(image, reference=name)
