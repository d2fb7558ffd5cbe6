"""Documents attached to a digest as OCI 1.1 artifacts.

Without the referrers API, OCI lists them in one shared index, where two writers can drop each other's entry. So there
each artifact also gets a tag of its own, and the index only serves other programs.
"""

import random
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from vllm_kiln.errors import PublishError
from vllm_kiln.registry import limits
from vllm_kiln.registry.repository import (
    OCI_INDEX,
    OCI_MANIFEST,
    Descriptor,
    OciManifest,
    OvertakenError,
    Repository,
    descriptor_of,
)

_EMPTY = b"{}"
_ATTEMPTS = 8
_REPEATED_IN_LISTS = {"artifact_type", "annotations"}


@dataclass(frozen=True)
class Kind:
    media_type: str
    file_name: str


def attach(
    repository: Repository, subject: OciManifest, kind: Kind, content: bytes, created: datetime
) -> str:
    """Return the artifact's digest. The same content gives the same artifact, so a rerun adds nothing."""
    annotations = {"org.opencontainers.image.created": f"{created:%Y-%m-%dT%H:%M:%SZ}"}
    title = {"annotations": {"org.opencontainers.image.title": kind.file_name}}
    artifact = OciManifest.of(
        OCI_MANIFEST,
        artifactType=kind.media_type,
        config=descriptor_of("application/vnd.oci.empty.v1+json", _EMPTY),
        layers=[descriptor_of(kind.media_type, content) | title],
        subject=subject.descriptor,
        annotations=annotations,
    )
    repository.put_blob(_EMPTY)
    repository.put_blob(content)
    if not repository.put(artifact):
        own_tag = f"{_own_tags_prefix(subject)}{artifact.digest[7:39]}"
        if repository.find(own_tag) is None:
            repository.put(artifact, own_tag)
        _complete_shared_index(repository, subject)
    return artifact.digest


def attached(repository: Repository, subject: OciManifest, *kinds: Kind) -> Iterator[tuple[Kind, str, bytes]]:
    """The kind, the artifact's digest and the content of each document."""
    # All three places: a registry that gained the API may not have taken over the older tags.
    referrers = repository.referrers(subject.digest)
    tagged = _under_own_tags(repository, subject, may_be_hidden=referrers is not None)
    entries = [*(referrers or ()), *_shared_index(repository, subject), *tagged]
    by_type = {kind.media_type: kind for kind in kinds}
    wanted = {
        entry.digest: by_type[entry.artifact_type] for entry in entries if entry.artifact_type in by_type
    }
    _check_count(len(wanted), subject)
    for digest, kind in wanted.items():
        contents = repository.manifest(digest).contents
        if not contents.subject or contents.subject.digest != subject.digest or len(contents.layers) != 1:
            raise PublishError(
                f"{digest} is listed with {repository.name}@{subject.digest}, but is no document about it.",
                "Somebody changed the repository by hand. Do not use this image.",
            )
        yield kind, digest, repository.blob(contents.layers[0])


def _check_count(count: int, subject: OciManifest) -> None:
    if count > limits.ATTACHMENTS:
        raise limits.exceeded(f"{subject.digest} has more than {limits.ATTACHMENTS} documents attached")


def _shared_tag(subject: OciManifest) -> str:
    return subject.digest.replace(":", "-")


def _own_tags_prefix(subject: OciManifest) -> str:
    return f"{_shared_tag(subject)}.kiln-"


def _shared_index(repository: Repository, subject: OciManifest) -> list[Descriptor]:
    index = repository.find(_shared_tag(subject))
    return index.contents.manifests if index else []


def _under_own_tags(repository: Repository, subject: OciManifest, *, may_be_hidden: bool) -> list[Descriptor]:
    prefix = _own_tags_prefix(subject)
    tags = [tag for tag in repository.tags(may_be_hidden=may_be_hidden) if tag.startswith(prefix)]
    _check_count(len(tags), subject)
    return [
        Descriptor.model_validate(
            artifact.descriptor | artifact.contents.model_dump(by_alias=True, include=_REPEATED_IN_LISTS)
        )
        for artifact in filter(None, map(repository.find, tags))
    ]


def _complete_shared_index(repository: Repository, subject: OciManifest) -> None:
    """Every writer looks again after it has written, so the last one puts back what it dropped."""
    for attempt in range(_ATTEMPTS):
        time.sleep(random.random() * max(0, attempt - 1) / 4)
        entries = _shared_index(repository, subject)
        listed = {entry.digest for entry in entries}
        tagged = _under_own_tags(repository, subject, may_be_hidden=False)
        if not (lacking := [entry for entry in tagged if entry.digest not in listed]):
            return
        manifests = [entry.model_dump(by_alias=True, exclude_unset=True) for entry in (*entries, *lacking)]
        with suppress(OvertakenError):
            repository.put(OciManifest.of(OCI_INDEX, manifests=manifests), _shared_tag(subject))
