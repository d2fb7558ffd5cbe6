"""cosign's `.sig` and `.att` tags, which admission controllers read.

Each tag is an image with one layer for each signature or attestation. The layers of all signers share that image.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from vllm_kiln.oci.manifests import OCI_MANIFEST, OciManifest, descriptor_of
from vllm_kiln.registry import limits
from vllm_kiln.registry.repository import OvertakenError, Repository

Suffix = Literal["sig", "att"]
_SIGNATURE_TYPE = "application/vnd.dev.cosign.simplesigning.v1+json"
_ATTESTATION_TYPE = "application/vnd.dsse.envelope.v1+json"
_SIGNATURE_KEY = "dev.cosignproject.cosign/signature"
_ATTEMPTS = 5


@dataclass(frozen=True)
class Layer:
    media_type: str
    content: bytes
    annotations: Mapping[str, str]

    @property
    def descriptor(self) -> dict[str, Any]:
        return descriptor_of(self.media_type, self.content) | {"annotations": dict(self.annotations)}


def signature_layer(claim: bytes, signature: str) -> Layer:
    return Layer(_SIGNATURE_TYPE, claim, {_SIGNATURE_KEY: signature})


def attestation_layer(envelope: bytes, predicate_type: str) -> Layer:
    """The signature is in the envelope, but cosign refuses a layer that lacks the annotation."""
    return Layer(_ATTESTATION_TYPE, envelope, {_SIGNATURE_KEY: "", "predicateType": predicate_type})


def claim_about(repository: Repository, digest: str) -> bytes:
    """The text that a signature under the `.sig` tag signs."""
    critical = {
        "identity": {"docker-reference": repository.name},
        "image": {"docker-manifest-digest": digest},
        "type": "cosign container image signature",
    }
    return json.dumps({"critical": critical, "optional": None}).encode()


def tag_of(digest: str, suffix: Suffix) -> str:
    return f"{digest.replace(':', '-')}.{suffix}"


def signatures_of(repository: Repository, digest: str) -> list[tuple[bytes, str]]:
    """Each claim about that digest, with its signature. Nothing has checked the signatures yet."""
    tag = tag_of(digest, "sig")
    manifest = repository.find(tag)
    layers = manifest.contents.layers if manifest else []
    if len(layers) > limits.ATTACHMENTS:
        raise limits.exceeded(f"{tag} has more than {limits.ATTACHMENTS} signatures")
    found = []
    for layer in layers:
        claim = repository.blob(layer)
        if _claimed_digest(claim) == digest:
            found.append((claim, layer.annotations.get(_SIGNATURE_KEY, "")))
    return found


def _claimed_digest(claim: bytes) -> object:
    try:
        return json.loads(claim)["critical"]["image"]["docker-manifest-digest"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def add_layers(repository: Repository, tag: str, layers: Sequence[Layer]) -> OciManifest:
    """Add those that the tag lacks. They go in one write, since an immutable tag allows no second one."""
    for _ in range(_ATTEMPTS - 1):
        try:
            return _add_layers_once(repository, tag, layers)
        except OvertakenError:
            continue
    return _add_layers_once(repository, tag, layers)


def _add_layers_once(repository: Repository, tag: str, layers: Sequence[Layer]) -> OciManifest:
    current = repository.find(tag)
    present = current.contents.layers if current else []
    descriptors = [layer.model_dump(by_alias=True, exclude_unset=True) for layer in present]
    for layer in layers:
        if layer.descriptor not in descriptors:
            repository.put_blob(layer.content)
            descriptors.append(layer.descriptor)
    if current and len(descriptors) == len(present):
        return current
    settings = {
        "architecture": "",
        "os": "",
        "config": {},
        "rootfs": {"type": "layers", "diff_ids": [descriptor["digest"] for descriptor in descriptors]},
    }
    config = json.dumps(settings).encode()
    repository.put_blob(config)
    config_descriptor = descriptor_of("application/vnd.oci.image.config.v1+json", config)
    manifest = OciManifest.of(OCI_MANIFEST, config=config_descriptor, layers=descriptors)
    repository.put(manifest, tag)
    return manifest
