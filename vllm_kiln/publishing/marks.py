"""How a job that releases an image and one that deletes it keep out of each other's way.

A registry has no locks, and deleting a digest deletes all of its tags. So each job first writes a tag that says what
it means to do, and only then looks for the other's. Of two such jobs, at least one sees the other, and gives way.
"""

import re
import time
import uuid
from collections.abc import Iterable
from dataclasses import dataclass

from vllm_kiln.errors import PublishError
from vllm_kiln.oci.manifests import OciManifest
from vllm_kiln.publishing.documents import EVIDENCE, PROVENANCE, SBOM, VEX
from vllm_kiln.publishing.published import Published
from vllm_kiln.registry.attachments import attached
from vllm_kiln.registry.repository import Repository
from vllm_kiln.registry.transport import RefusedError

# A job deletes only for this long after it has written its marks.
DELETING_SECONDS = 1800
# Other jobs respect a mark for longer, since their clocks may differ.
_RESPECTED_SECONDS = 2 * DELETING_SECONDS
_KEPT = re.compile(r"sha256-([0-9a-f]{64})\.released")
_DELETING = re.compile(r"sha256-([0-9a-f]{64})\.deleting-(\d+)-([0-9a-f]+)")


@dataclass(frozen=True)
class DeletionMark:
    digest: str
    time: int
    job: str

    @classmethod
    def for_each(cls, digests: Iterable[str]) -> list["DeletionMark"]:
        now = int(time.time())
        job = uuid.uuid4().hex[:8]
        return [cls(digest, now, job) for digest in digests]

    @property
    def tag(self) -> str:
        return f"{self.digest.replace(':', '-')}.deleting-{self.time}-{self.job}"

    @property
    def has_expired(self) -> bool:
        return time.time() > self.time + _RESPECTED_SECONDS


def deletion_marks(tags: Iterable[str]) -> list[DeletionMark]:
    matches = filter(None, map(_DELETING.fullmatch, tags))
    return [DeletionMark(f"sha256:{found[1]}", int(found[2]), found[3]) for found in matches]


def claimed_digests(tags: Iterable[str]) -> set[str]:
    return {f"sha256:{found[1]}" for found in map(_KEPT.fullmatch, tags) if found}


def claim_for_release(image: Published) -> None:
    """Once this returns, no `clean` deletes the image or its documents."""
    repository = image.repository
    _write_claim(repository, image.manifest)
    for mark in deletion_marks(repository.tags(may_be_hidden=True)):
        if mark.digest == image.manifest.digest and not mark.has_expired:
            raise PublishError(
                f"Another job is deleting {image.name} as an old candidate. Nothing was released.",
                "Let its `clean --repo` end, and publish the image again. If that job was killed, wait an hour.",
            )
    # A `clean` may have come and gone since they were read. Writing the claim has then brought back only the image.
    documents = attached(repository, image.manifest.digest, EVIDENCE, SBOM, PROVENANCE, VEX)
    lost = {image.sbom_digest, *image.trusted, *image.provenance} - {digest for _, digest, _ in documents}
    if lost or not repository.has(image.manifest.digest):
        raise PublishError(
            f"Another job has just deleted {image.name} as an old candidate. Nothing was released.",
            "Publish the image again.",
        )


def _write_claim(repository: Repository, image: OciManifest) -> None:
    tag = f"{image.digest.replace(':', '-')}.released"
    try:
        if not repository.has(tag):
            repository.move(tag, image)
    except RefusedError as error:
        if (
            not error.is_by_rule
        ):  # Where such tags are refused, `clean` cannot write its own, and deletes nothing.
            raise
