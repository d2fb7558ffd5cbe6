"""One repository's manifests, small blobs and tags. Whatever is read by digest is checked against it."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import urljoin

from vllm_kiln.errors import PublishError
from vllm_kiln.registry.references import DIGEST, Reference
from vllm_kiln.registry.transport import Transport

OCI_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
OCI_INDEX = "application/vnd.oci.image.index.v1+json"
DOCKER_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
DOCKER_INDEX = "application/vnd.docker.distribution.manifest.list.v2+json"
_ACCEPT = {"Accept": ", ".join((OCI_MANIFEST, OCI_INDEX, DOCKER_MANIFEST, DOCKER_INDEX))}


def digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def descriptor_of(media_type: str, content: bytes) -> dict[str, Any]:
    return {"mediaType": media_type, "digest": digest_of(content), "size": len(content)}


def json_object(content: bytes, what: str) -> dict[str, Any]:
    try:
        if isinstance(document := json.loads(content), dict):
            return document
    except ValueError:
        pass
    raise PublishError(f"{what} is not a JSON object.", "Check that the address is a registry's.")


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
    def document(self) -> dict[str, Any]:
        return json_object(self.content, f"The manifest {self.digest}")

    @property
    def config_digest(self) -> str:
        return str(self.document.get("config", {}).get("digest", ""))

    def is_image(self, image_id: str) -> bool:
        """An engine names an image by its configuration or, with containerd's store, by its manifest."""
        return bool(image_id) and image_id in (self.config_digest, self.digest)


class Repository:
    def __init__(self, reference: Reference, transport: Transport) -> None:
        self.name, self.transport = reference.repository, transport
        self._root = f"/v2/{reference.path}"

    def find(self, tag_or_digest: str) -> OciManifest | None:
        response = self.transport.request(
            "GET", f"{self._root}/manifests/{tag_or_digest}", [404], headers=_ACCEPT
        )
        if response.status_code == 404:
            return None
        if DIGEST.fullmatch(tag_or_digest):
            self._confirm(tag_or_digest, response.content)
        return OciManifest(response.headers.get("Content-Type", "").partition(";")[0], response.content)

    def manifest(self, tag_or_digest: str) -> OciManifest:
        if found := self.find(tag_or_digest):
            return found
        raise PublishError(f"{self.name} holds no {tag_or_digest}.", "Check the name, or publish it first.")

    def put(self, manifest: OciManifest, tag: str = "") -> bool:
        """Store it and read it back. Return whether the registry took note of its subject."""
        name, headers = tag or manifest.digest, {"Content-Type": manifest.media_type}
        response = self.transport.request(
            "PUT", f"{self._root}/manifests/{name}", data=manifest.content, headers=headers
        )
        if (found := self.manifest(name).digest) != manifest.digest:
            raise OvertakenError(
                f"{self.name}:{name} was set to {manifest.digest}, but now is {found}.",
                "Another job publishes this device at the same time. Let it end, then run this again.",
            )
        return "OCI-Subject" in response.headers

    def has_blob(self, digest: str) -> bool:
        return self.transport.request("HEAD", f"{self._root}/blobs/{digest}", [404]).status_code != 404

    def blob(self, digest: str) -> bytes:
        return self._confirm(digest, self.transport.request("GET", f"{self._root}/blobs/{digest}").content)

    def put_blob(self, content: bytes) -> None:
        if not self.has_blob(digest := digest_of(content)):
            headers = {"Content-Type": "application/octet-stream"}
            self.transport.request(
                "PUT", self._new_upload(), params={"digest": digest}, data=content, headers=headers
            )

    def check_writable(self) -> None:
        """Begin an upload and drop it, so that a wrong login shows before the long work."""
        self.transport.request("DELETE", self._new_upload(), range(400, 600))

    def tags(self) -> list[str]:
        return [tag for page in self.pages("tags/list") or () for tag in page.get("tags") or ()]

    def pages(self, path: str) -> list[dict[str, Any]] | None:
        """Every page of a listing, or None where the registry has no such listing."""
        pages: list[dict[str, Any]] = []
        address = f"{self._root}/{path}"
        while address:
            response = self.transport.request("GET", address, [] if pages else [404, 405])
            if not response.ok:
                return None
            pages.append(json_object(response.content, f"{self.name}'s {path}"))
            address = response.links.get("next", {}).get("url", "")
        return pages

    def _new_upload(self) -> str:
        response = self.transport.request("POST", f"{self._root}/blobs/uploads/")
        if "Location" not in response.headers:
            raise PublishError(f"{self.name} began no upload.", "Check that the address is a registry's.")
        return urljoin(response.url, response.headers["Location"])

    def _confirm(self, digest: str, content: bytes) -> bytes:
        if digest_of(content) != digest:
            raise PublishError(
                f"{self.name} gave content for {digest} whose digest is {digest_of(content)}.",
                "The registry, or something on the way to it, changed it. Do not use this image.",
            )
        return content


class OvertakenError(PublishError):
    """Somebody else wrote a tag just after we did."""
