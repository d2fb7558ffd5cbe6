"""Manifests and indexes, and the descriptors by which they name other files."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, TypeVar

from pydantic import ConfigDict, Field, ValidationError, model_validator
from pydantic.alias_generators import to_camel

from vllm_kiln._util.tables import Record, first_problem
from vllm_kiln.errors import PublishError

OCI_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
OCI_INDEX = "application/vnd.oci.image.index.v1+json"
DOCKER_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
DOCKER_INDEX = "application/vnd.docker.distribution.manifest.list.v2+json"
OCI_CONFIG = "application/vnd.oci.image.config.v1+json"
OCI_LAYER = "application/vnd.oci.image.layer.v1.tar"


class Document(Record):
    """JSON that a registry sends, checked as it is read. Only the keys in use are named."""

    model_config = ConfigDict(alias_generator=to_camel)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, value: Any) -> Any:
        """Registries are written in Go, whose empty list is null."""
        return {key: it for key, it in value.items() if it is not None} if isinstance(value, dict) else value


class OciPlatform(Document):
    model_config = ConfigDict(extra="allow")

    os: str = ""
    architecture: str = ""

    def __str__(self) -> str:
        return f"{self.os}/{self.architecture}"


class Descriptor(Document):
    model_config = ConfigDict(extra="allow")  # Others' entries in a list that we rewrite must lose nothing.

    digest: Annotated[str, Field(pattern=r"^[a-z0-9]+:[0-9a-f]{32,128}$")]
    size: Annotated[int, Field(ge=0)]
    artifact_type: str = ""
    platform: OciPlatform = OciPlatform()
    annotations: dict[str, str] = {}


class Contents(Document):
    """Of a manifest or an index."""

    config: Descriptor | None = None
    layers: list[Descriptor] = []
    manifests: list[Descriptor] = []
    subject: Descriptor | None = None
    artifact_type: str = ""
    annotations: dict[str, str] = {}

    @property
    def images(self) -> list[Descriptor]:
        """buildx lists its attestations among the platforms."""
        return [entry for entry in self.manifests if str(entry.platform) != "unknown/unknown"]


AnyDocument = TypeVar("AnyDocument", bound=Document)


def parse_document(kind: type[AnyDocument], content: bytes, what: str) -> AnyDocument:
    try:
        return kind.model_validate_json(content)
    except ValidationError as error:
        raise PublishError(
            f"{what} is malformed: {first_problem(error)}.",
            "Check that the URL is a registry's. If it is, tell whoever runs it.",
        ) from None


def digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def descriptor_of(media_type: str, content: bytes) -> dict[str, Any]:
    return {"mediaType": media_type, "digest": digest_of(content), "size": len(content)}


@dataclass(frozen=True)
class OciManifest:
    media_type: str
    content: bytes

    @classmethod
    def of(cls, media_type: str, **fields: Any) -> OciManifest:
        return cls(media_type, json.dumps({"schemaVersion": 2, "mediaType": media_type, **fields}).encode())

    @property
    def digest(self) -> str:
        return digest_of(self.content)

    @property
    def descriptor(self) -> dict[str, Any]:
        return descriptor_of(self.media_type, self.content)

    @property
    def is_index(self) -> bool:
        return self.media_type in (OCI_INDEX, DOCKER_INDEX)

    @cached_property
    def contents(self) -> Contents:
        return parse_document(Contents, self.content, f"The manifest {self.digest}")

    @property
    def config_digest(self) -> str:
        return self.contents.config.digest if self.contents.config else ""

    def is_image(self, image_id: str) -> bool:
        """An engine names an image by its configuration or, with containerd's store, by its manifest."""
        return bool(image_id) and image_id in (self.config_digest, self.digest)
