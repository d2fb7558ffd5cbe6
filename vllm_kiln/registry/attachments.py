"""Documents attached to a digest as OCI 1.1 artifacts, with or without the referrers API."""

from __future__ import annotations

import random
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from vllm_kiln.errors import PublishError
from vllm_kiln.registry.repository import (
    OCI_INDEX,
    OCI_MANIFEST,
    OciManifest,
    OvertakenError,
    Repository,
    descriptor_of,
)

_EMPTY = b"{}"
_ATTEMPTS = 5


@dataclass(frozen=True)
class Kind:
    media_type: str
    file_name: str


@dataclass(frozen=True)
class Attachment:
    digest: str
    content: bytes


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
        entry = artifact.descriptor | {"artifactType": kind.media_type, "annotations": annotations}
        _list_under_tag(repository, subject, entry)
    return artifact.digest


def attached(repository: Repository, subject: OciManifest, kind: Kind) -> list[Attachment]:
    # Both places: a registry that gained the API may not have taken over the older tags.
    pages = repository.pages(f"referrers/{subject.digest}") or ()
    entries = [*(e for page in pages for e in page.get("manifests") or ()), *_under_tag(repository, subject)]
    digests = dict.fromkeys(
        entry["digest"] for entry in entries if entry.get("artifactType") == kind.media_type
    )
    return [_read(repository, subject, digest) for digest in digests]


def _read(repository: Repository, subject: OciManifest, digest: str) -> Attachment:
    document = repository.manifest(digest).document
    if document.get("subject", {}).get("digest") != subject.digest or len(document.get("layers", ())) != 1:
        raise PublishError(
            f"{digest} is listed with {repository.name}@{subject.digest}, but is no document about it.",
            "Somebody changed the repository by hand. Do not use this image.",
        )
    return Attachment(digest, repository.blob(document["layers"][0]["digest"]))


def _referrers_tag(subject: OciManifest) -> str:
    return subject.digest.replace(":", "-")


def _under_tag(repository: Repository, subject: OciManifest) -> list[dict[str, Any]]:
    index = repository.find(_referrers_tag(subject))
    return list(index.document.get("manifests") or ()) if index else []


def _list_under_tag(repository: Repository, subject: OciManifest, entry: dict[str, Any]) -> None:
    """Registries have no compare-and-swap, so an entry that another writer dropped is written again."""
    for attempt in range(_ATTEMPTS):
        time.sleep(random.random() * attempt / 2)
        entries = _under_tag(repository, subject)
        if any(other["digest"] == entry["digest"] for other in entries):
            return
        with suppress(OvertakenError):
            repository.put(OciManifest.of(OCI_INDEX, manifests=[*entries, entry]), _referrers_tag(subject))
            return
    raise PublishError(f"Others keep rewriting the attachments of {subject.digest}.", "Run this again.")
