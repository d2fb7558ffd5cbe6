"""Check all that a registry holds under one name."""

from __future__ import annotations

from vllm_kiln.errors import PublishError
from vllm_kiln.evidence import ImageEvidence
from vllm_kiln.evidence_rules import may_be_released
from vllm_kiln.publishing.published import MISMATCH, Published, read_published
from vllm_kiln.publishing.signing import Trust
from vllm_kiln.publishing.tags import Tags, looks_like_a_release
from vllm_kiln.registry.references import Reference
from vllm_kiln.registry.repository import OciManifest, Repository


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
        if looks_like_a_release(reference.tag) and image.verdict.best:
            _check_release(name, reference.tag, image.verdict.best)
    return whole, images


def _check_index(index: OciManifest, images: list[Published]) -> None:
    listed = [str(entry.platform) for entry in index.contents.manifests]
    if not images or listed != [image.platform for image in images]:
        raise PublishError(f"The index {index.digest} does not hold the platforms that it lists.", MISMATCH)


def _check_release(name: str, tag: str, evidence: ImageEvidence) -> None:
    if not Tags(evidence.device, evidence.vllm_version).names_a_release(tag):
        raise PublishError(f"{name} holds {evidence.device} with vLLM {evidence.vllm_version}.", MISMATCH)
    if not may_be_released(evidence):
        raise PublishError(
            f"{name} is a release tag, but has `{evidence.evidence}` evidence and needs `{evidence.top_evidence}`.",
            "Nobody accepted that on record, so the tag was set by hand.",
        )
