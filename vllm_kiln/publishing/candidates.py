"""Push a proved image as a candidate with its documents, and release it if it is ready."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import docker

from vllm_kiln.engine.pushing import push_image
from vllm_kiln.errors import PublishError
from vllm_kiln.evidence import ImageEvidence
from vllm_kiln.progress import Progress
from vllm_kiln.publishing.gate import Proved
from vllm_kiln.publishing.published import SBOM, attach_evidence, read_published
from vllm_kiln.publishing.releases import NotReadyError, ReleaseOptions, release
from vllm_kiln.publishing.sbom import make_sbom
from vllm_kiln.publishing.signing import Trust
from vllm_kiln.publishing.tags import Tags
from vllm_kiln.registry.attachments import attach
from vllm_kiln.registry.repository import OciManifest, Repository


@dataclass(frozen=True)
class Outcome:
    evidence: ImageEvidence
    """With its digest and tags."""
    held_back: str = ""
    """Why it is only a candidate."""
    is_new: bool = True


def publish(
    client: docker.DockerClient,
    proved: Proved,
    repository: Repository,
    options: ReleaseOptions,
    progress: Progress,
    *,
    candidate_only: bool = False,
) -> Outcome:
    evidence = proved.evidence
    tag = Tags(evidence.device, evidence.vllm_version).candidate(
        evidence.platform, evidence.inputs or evidence.id
    )
    with progress.step(f"Push {repository.name}:{tag}", "push"), ThreadPoolExecutor(1) as beside:
        listing = beside.submit(make_sbom, client, proved.image, proved.manifest)
        # What is to be signed is pushed now: anyone who can push could have written the earlier manifest.
        manifest = None if options.signer else repository.find(tag)
        if manifest is None or not manifest.is_image(proved.image.id):
            manifest = _pushed(client, proved, repository, tag, progress)
        sbom = listing.result()
    with progress.step("Attach the evidence and the SBOM", "attach"):
        made = [
            manifest.digest,
            attach(repository, manifest, SBOM, sbom, proved.image.created),
            attach_evidence(repository, manifest, evidence),
        ]
        trust = Trust.of(None, options.signer, *made)
        published = read_published(repository, manifest, trust).cleared(options.waiver)
    held_back, tags, is_new = "--candidate was given.", [tag], True
    with progress.step("Sign and tag" if options.signer else "Tag", "tag"):
        try:
            if not candidate_only:
                released = release(repository, [published], options)
                held_back, tags, is_new = "", list(released.tags), released.is_new
                (published,) = released.images
        except NotReadyError as error:
            held_back = str(error)
        if held_back and options.signer:
            published.sign(options.signer)
    place = {"repository": repository.name, "digest": manifest.digest, "tags": tags}
    own = {"image": evidence.image, "inputs": evidence.inputs, "layers": proved.layers}
    return Outcome(published.evidence.model_copy(update=place | own), held_back, is_new)


def _pushed(
    client: docker.DockerClient, proved: Proved, repository: Repository, tag: str, progress: Progress
) -> OciManifest:
    digest = push_image(client, proved.image, repository.name, tag, repository.transport.login, progress)
    manifest = repository.manifest(digest)
    if not manifest.is_image(proved.image.id):
        raise PublishError(
            f"{repository.name}@{digest} arrived, but it is not the tested image {proved.image.id}.",
            "Something renamed images on this engine during the push. Nothing was released; run this again.",
        )
    return manifest
