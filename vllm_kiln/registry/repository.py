"""One repository's manifests, small blobs and tags. Whatever is read by digest is checked against it."""

from __future__ import annotations

import time
from collections.abc import Collection
from contextlib import suppress

from pydantic import Field

from vllm_kiln.errors import PublishError
from vllm_kiln.oci.manifests import (
    DOCKER_INDEX,
    DOCKER_MANIFEST,
    OCI_INDEX,
    OCI_MANIFEST,
    AnyDocument,
    Contents,
    Descriptor,
    Document,
    OciManifest,
    OciPlatform,
    digest_of,
    parse_document,
)
from vllm_kiln.registry import limits
from vllm_kiln.registry.access import Login, docker_login
from vllm_kiln.registry.references import DIGEST, Reference
from vllm_kiln.registry.transport import RefusedError, Transport, resolve_link
from vllm_kiln.site.site import Site

_ACCEPT = {"Accept": ", ".join((OCI_MANIFEST, OCI_INDEX, DOCKER_MANIFEST, DOCKER_INDEX))}
_BY_POLICY = 412


class TagList(Document):
    tags: list[str] = []


class _RunSettings(Document):
    labels: dict[str, str] = Field(default_factory=dict, alias="Labels")
    variables: list[str] = Field(default_factory=list, alias="Env")


class ImageConfig(OciPlatform):
    config: _RunSettings = _RunSettings()


class Repository:
    def __init__(self, reference: Reference, site: Site, login: Login | None = None) -> None:
        """Without a login, Docker's own is used."""
        self.name = reference.repository
        self.site = site
        self.transport = Transport(reference, login or docker_login(reference.registry, site), site)
        self.referrers_refused_with = 0
        """The status with which the referrers route refused, once it has."""

    def find(self, tag_or_digest: str) -> OciManifest | None:
        try:
            response = self.transport.request("GET", f"manifests/{tag_or_digest}", [404], headers=_ACCEPT)
        except RefusedError as error:
            if error.status != _BY_POLICY:
                raise
            raise WithheldError(
                error.problem,
                "The registry's policy keeps that manifest back. If it wants a signature, give --sign-key to every "
                "command that writes there, and sign or delete what was written without one. If it wants a scan, "
                "run this again once the scan has passed.",
            ) from None
        if response.status == 404:
            return None
        if DIGEST.fullmatch(tag_or_digest):
            self._confirm(tag_or_digest, response.content)
        return OciManifest(response.headers.get("Content-Type", "").partition(";")[0], response.content)

    def manifest(self, tag_or_digest: str) -> OciManifest:
        if found := self.find(tag_or_digest):
            return found
        raise PublishError(
            f"{self.name} contains no {tag_or_digest}.", "Check the name, or publish it first."
        )

    def has(self, tag_or_digest: str) -> bool:
        try:
            return self.find(tag_or_digest) is not None
        except WithheldError:
            return True

    def digest_at(self, tag: str) -> str:
        """Empty if there is no such tag. Docker Hub counts no HEAD request as a pull."""
        answer = self.transport.request("HEAD", f"manifests/{tag}", [404, _BY_POLICY], headers=_ACCEPT)
        digest = answer.headers.get("Docker-Content-Digest", "")
        if answer.status == 404:
            return ""
        if DIGEST.fullmatch(digest):
            return digest
        found = self.find(tag)
        return found.digest if found else ""

    def delete(self, digest: str) -> None:
        """Every tag that names it goes too."""
        self.transport.request("DELETE", f"manifests/{digest}", [404])

    def await_manifest(self, digest: str) -> OciManifest:
        """A registry may withhold what was just pushed until it has scanned it."""
        waited = 0.0
        pause = 0.25
        while True:
            try:
                return self.manifest(digest)
            except WithheldError as error:
                if waited >= limits.SCAN_SECONDS:
                    raise
                if pause == 1:
                    self.site.progress.note(f"{error.problem}\nWaiting up to {limits.SCAN_SECONDS} s for it.")
            time.sleep(pause)
            waited += pause
            pause = min(2 * pause, 10)

    def points_at(self, tag: str, manifest: OciManifest) -> bool:
        try:
            found = self.find(tag)
        except WithheldError:
            # A policy goes by content. So if this manifest is served, the tag names another. If not, this raises.
            self.find(manifest.digest)
            return False
        return found is not None and found.digest == manifest.digest

    def put(self, manifest: OciManifest, tag: str = "") -> None:
        """Store it, and read it back if the registry allows that."""
        name = tag or manifest.digest
        headers = {"Content-Type": manifest.media_type}
        self.transport.request("PUT", f"manifests/{name}", data=manifest.content, headers=headers)
        with suppress(WithheldError):
            found = self.manifest(name).digest
            if found != manifest.digest:
                raise OvertakenError(
                    f"{self.name}:{name} was set to {manifest.digest}, but now is {found}.",
                    "Another job publishes this device at the same time. Let it end, then run this again.",
                )

    def move(self, tag: str, manifest: OciManifest) -> str:
        """Point the tag at it. If the registry keeps the tag where it is, return its reason."""
        try:
            self.put(manifest, tag)
        except RefusedError as error:
            if not (error.is_by_rule and self.has(tag)):
                raise
            return error.problem
        return ""

    def has_blob(self, digest: str) -> bool:
        return self.transport.request("HEAD", f"blobs/{digest}", [404]).status != 404

    def blob(self, descriptor: Descriptor) -> bytes:
        digest = descriptor.digest
        if descriptor.size > limits.BLOB_BYTES:
            raise limits.exceeded(
                f"{self.name}@{digest} is a document of more than {limits.BLOB_BYTES} bytes"
            )
        answer = self.transport.request("GET", f"blobs/{digest}", most_bytes=descriptor.size)
        return self._confirm(digest, answer.content)

    def image_config(self, manifest: OciManifest) -> ImageConfig:
        name = f"{self.name}@{manifest.digest}"
        if manifest.contents.config is None:
            raise PublishError(f"{name} is no image.", "Give the tag or digest that `publish` printed.")
        return parse_document(
            ImageConfig, self.blob(manifest.contents.config), f"The configuration of {name}"
        )

    def images_of(self, manifest: OciManifest) -> list[OciManifest]:
        if not manifest.is_index:
            return [manifest]
        if len(manifest.contents.manifests) > limits.PLATFORMS:
            raise limits.exceeded(f"The index {manifest.digest} lists more than {limits.PLATFORMS} images")
        return [self.manifest(entry.digest) for entry in manifest.contents.images]

    def put_blob(self, content: bytes) -> None:
        digest = digest_of(content)
        if not self.has_blob(digest):
            headers = {"Content-Type": "application/octet-stream"}
            self.transport.request(
                "PUT", self._begin_upload(), params={"digest": digest}, data=content, headers=headers
            )

    def check_writable(self) -> None:
        """Begin an upload and drop it, so that a wrong login shows before the long work."""
        self.transport.request("DELETE", self._begin_upload(), range(400, 600))

    def tags(self, *, may_be_hidden: bool = False) -> list[str]:
        absent = [404, 405]
        if may_be_hidden:
            absent += [401, 403]
        pages = self._pages("tags/list", TagList, absent)
        return [tag for page in pages for tag in page.tags]

    def referrers(self, digest: str) -> list[Descriptor] | None:
        """None where the registry has no referrers API. It should say that with 404, but many use another status."""
        if self.referrers_refused_with:
            return None
        try:
            pages = self._pages(f"referrers/{digest}", Contents, ())
        except RefusedError as error:
            if not (400 <= error.status < 500 or error.status == 501):
                raise
            self.referrers_refused_with = error.status
            if error.status == 429:
                self.site.progress.note(f"warning: {error.problem}\nOnly documents with a tag can be found.")
            return None
        return [entry for page in pages for entry in page.manifests]

    def _pages(self, path: str, kind: type[AnyDocument], absent: Collection[int]) -> list[AnyDocument]:
        """`absent` are the statuses of the first page that mean an empty list."""
        pages: dict[str, AnyDocument] = {}
        what = f"{self.name}'s {path}"
        address = self.transport.address_of(path)
        size = 0
        while address:
            if address in pages:
                raise limits.exceeded(f"The pages of {what} go round in a circle")
            if len(pages) >= limits.PAGES or size > limits.LISTING_BYTES:
                raise limits.exceeded(f"{what} has over {limits.PAGES} pages or {limits.LISTING_BYTES} bytes")
            answer = self.transport.request("GET", address, () if pages else absent)
            if not answer.ok:
                break
            pages[address] = parse_document(kind, answer.content, what)
            size += len(answer.content)
            address = resolve_link(answer, answer.next_page) if answer.next_page else ""
        return list(pages.values())

    def _begin_upload(self) -> str:
        response = self.transport.request("POST", "blobs/uploads/")
        if "Location" not in response.headers:
            raise PublishError(f"{self.name} began no upload.", "Check that the URL is a registry's.")
        return resolve_link(response, response.headers["Location"])

    def _confirm(self, digest: str, content: bytes) -> bytes:
        if digest_of(content) != digest:
            raise PublishError(
                f"{self.name} gave content for {digest} whose digest is {digest_of(content)}.",
                "The registry, or something on the way to it, changed it. Do not use this image.",
            )
        return content


class WithheldError(PublishError):
    """The registry has a manifest, but serves none that is unsigned, unscanned or vulnerable."""


class OvertakenError(PublishError):
    """Somebody else wrote a tag just after we did."""
