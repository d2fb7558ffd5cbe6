"""One repository's manifests, small blobs and tags. Whatever is read by digest is checked against it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from vllm_kiln.errors import PublishError
from vllm_kiln.registry import limits
from vllm_kiln.registry.access import Login, docker_login
from vllm_kiln.registry.documents import AnyDocument, Contents, Descriptor, ImageConfig, TagList, parse
from vllm_kiln.registry.references import DIGEST, Reference
from vllm_kiln.registry.transport import Transport, located
from vllm_kiln.site.site import Site

OCI_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
OCI_INDEX = "application/vnd.oci.image.index.v1+json"
DOCKER_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
DOCKER_INDEX = "application/vnd.docker.distribution.manifest.list.v2+json"
_ACCEPT = {"Accept": ", ".join((OCI_MANIFEST, OCI_INDEX, DOCKER_MANIFEST, DOCKER_INDEX))}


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
        return parse(Contents, self.content, f"The manifest {self.digest}")

    @property
    def config_digest(self) -> str:
        return self.contents.config.digest if self.contents.config else ""

    def is_image(self, image_id: str) -> bool:
        """An engine names an image by its configuration or, with containerd's store, by its manifest."""
        return bool(image_id) and image_id in (self.config_digest, self.digest)


class Repository:
    def __init__(self, reference: Reference, site: Site, login: Login | None = None) -> None:
        """Without a login, Docker's own is used."""
        self.name, self.site = reference.repository, site
        self.transport = Transport(reference.registry, login or docker_login(reference.registry, site), site)
        self._root = f"/v2/{reference.path}"

    def find(self, tag_or_digest: str) -> OciManifest | None:
        response = self.transport.request(
            "GET", f"{self._root}/manifests/{tag_or_digest}", [404], headers=_ACCEPT
        )
        if response.status == 404:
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
        return self.transport.request("HEAD", f"{self._root}/blobs/{digest}", [404]).status != 404

    def blob(self, descriptor: Descriptor) -> bytes:
        digest, size = descriptor.digest, descriptor.size
        if size > limits.BLOB_BYTES:
            raise limits.exceeded(
                f"{self.name}@{digest} is a document of more than {limits.BLOB_BYTES} bytes"
            )
        answer = self.transport.request("GET", f"{self._root}/blobs/{digest}", most_bytes=size)
        return self._confirm(digest, answer.content)

    def image_config(self, manifest: OciManifest) -> ImageConfig:
        name = f"{self.name}@{manifest.digest}"
        if manifest.contents.config is None:
            raise PublishError(f"{name} is no image.", "Give the tag or digest that `publish` printed.")
        return parse(ImageConfig, self.blob(manifest.contents.config), f"The configuration of {name}")

    def images_of(self, manifest: OciManifest) -> list[OciManifest]:
        if not manifest.is_index:
            return [manifest]
        if len(manifest.contents.manifests) > limits.PLATFORMS:
            raise limits.exceeded(f"The index {manifest.digest} lists more than {limits.PLATFORMS} images")
        return [self.manifest(entry.digest) for entry in manifest.contents.manifests]

    def put_blob(self, content: bytes) -> None:
        if not self.has_blob(digest := digest_of(content)):
            headers = {"Content-Type": "application/octet-stream"}
            self.transport.request(
                "PUT", self._new_upload(), params={"digest": digest}, data=content, headers=headers
            )

    def check_writable(self) -> None:
        """Begin an upload and drop it, so that a wrong login shows before the long work."""
        self.transport.request("DELETE", self._new_upload(), range(400, 600))

    def tags(self, *, may_be_hidden: bool = False) -> list[str]:
        pages = self._pages("tags/list", TagList, (404, 405, *(401, 403) * may_be_hidden))
        return [tag for page in pages for tag in page.tags]

    def referrers(self, digest: str) -> list[Descriptor] | None:
        """None where the registry has no referrers API."""
        pages = self._pages(f"referrers/{digest}", Contents, (404, 405))
        return [entry for page in pages for entry in page.manifests] if pages else None

    def _pages(self, path: str, kind: type[AnyDocument], absent: Collection[int]) -> list[AnyDocument]:
        pages: dict[str, AnyDocument] = {}
        what, address, size = f"{self.name}'s {path}", f"{self.transport.origin}{self._root}/{path}", 0
        while address:
            if address in pages:
                raise limits.exceeded(f"The pages of {what} go round in a circle")
            if len(pages) >= limits.PAGES or size > limits.LISTING_BYTES:
                raise limits.exceeded(f"{what} has over {limits.PAGES} pages or {limits.LISTING_BYTES} bytes")
            answer = self.transport.request("GET", address, () if pages else absent)
            if not answer.ok:
                break
            pages[address], size = parse(kind, answer.content, what), size + len(answer.content)
            address = answer.next_page and located(answer, answer.next_page)
        return list(pages.values())

    def _new_upload(self) -> str:
        response = self.transport.request("POST", f"{self._root}/blobs/uploads/")
        if "Location" not in response.headers:
            raise PublishError(f"{self.name} began no upload.", "Check that the address is a registry's.")
        return located(response, response.headers["Location"])

    def _confirm(self, digest: str, content: bytes) -> bytes:
        if digest_of(content) != digest:
            raise PublishError(
                f"{self.name} gave content for {digest} whose digest is {digest_of(content)}.",
                "The registry, or something on the way to it, changed it. Do not use this image.",
            )
        return content


class OvertakenError(PublishError):
    """Somebody else wrote a tag just after we did."""
