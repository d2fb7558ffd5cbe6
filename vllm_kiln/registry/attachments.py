"""Attach documents to a digest, and find them again.

A document that the referrers API does not list gets a tag of its own, which no other writer touches and which never
has to move. OCI's own fallback is one shared index, where writers can drop each other's entries. We fill that in as
far as the registry allows, but only for other programs.
"""

import random
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import datetime

from vllm_kiln.errors import PublishError
from vllm_kiln.oci.manifests import OCI_INDEX, Descriptor, OciManifest
from vllm_kiln.registry import limits
from vllm_kiln.registry.documents import (
    EMPTY_CONFIG,
    Kind,
    content_of,
    put_artifact,
    type_and_subject,
    upload_as_image,
)
from vllm_kiln.registry.repository import OvertakenError, Repository, WithheldError
from vllm_kiln.registry.transport import RefusedError

_ATTEMPTS = 8
_COSIGNS_SUFFIXES = ("sig", "att", "sbom")
_REPEATED_IN_LISTS = {"artifact_type", "annotations"}
# Some lists give an artifact's config type in place of its own. Only its manifest tells then.
_UNKNOWN_TYPES = ("", EMPTY_CONFIG)


def attach(
    repository: Repository,
    subject: OciManifest,
    kind: Kind,
    content: bytes,
    created: datetime,
    *,
    always_tagged: bool = False,
) -> str:
    """Return the digest of its manifest. The same content gives the same manifest, so a rerun adds nothing."""
    timestamp = f"{created:%Y-%m-%dT%H:%M:%SZ}"
    try:
        artifact = put_artifact(repository, subject, kind, content, timestamp)
    except RefusedError as error:
        if not error.is_by_rule:
            raise
        image = upload_as_image(repository, subject, kind, content, timestamp)
        return _give_own_tag(repository, subject.digest, image)
    # Not by the OCI-Subject header: some registries send it and list nothing.
    referrers = repository.referrers(subject.digest)
    if always_tagged or artifact.digest not in {entry.digest for entry in referrers or ()}:
        _give_own_tag(repository, subject.digest, artifact)
    if referrers is None:
        _complete_shared_index(repository, subject.digest)
    return artifact.digest


def attached(
    repository: Repository, subject: str, *kinds: Kind, if_readable: bool = False
) -> Iterator[tuple[Kind, str, bytes]]:
    """The kind, the manifest's digest and the content of each document about that digest, in either form.

    One that is listed but gone or withheld raises, since it may record a failure. `if_readable` leaves it out.
    """
    by_type = {kind.media_type: kind for kind in kinds}
    for place, listed_type in _document_places(repository, subject, by_type).items():
        must_exist = listed_type in by_type and not if_readable
        try:
            document = repository.manifest(place) if must_exist else repository.find(place)
        except WithheldError:
            if if_readable:
                continue
            raise
        if document is None:
            continue
        own_type, about = type_and_subject(repository, document)
        kind = by_type.get(listed_type) or by_type.get(own_type)
        if kind:
            if about != subject or len(document.contents.layers) != 1:
                raise PublishError(
                    f"{place} is listed with {repository.name}@{subject}, but is no document about it.",
                    "Somebody changed the repository by hand. Do not use this image.",
                )
            yield kind, document.digest, content_of(repository, document)


def documents_about(repository: Repository, subject: str, spared: Collection[str]) -> Iterator[str]:
    """The digest of every manifest that is only about the subject, whoever attached it, in an order to delete them.

    The shared index comes first, so that it never lists what is gone. A document comes after those about itself.
    """
    tags = repository.tags()
    places = list(_document_places(repository, subject, None))
    for tag in (_shared_tag(subject), *(f"{_shared_tag(subject)}.{suffix}" for suffix in _COSIGNS_SUFFIXES)):
        digest = repository.digest_at(tag) if tag in tags else ""
        if digest and digest != subject and digest not in spared:
            yield digest
    seen = set(spared)
    for place in places:
        document = repository.find(place)
        if document and document.digest not in seen and type_and_subject(repository, document)[1] == subject:
            seen.add(document.digest)
            yield from documents_about(repository, document.digest, spared)
            yield document.digest


def _document_places(
    repository: Repository, subject: str, media_types: Collection[str] | None
) -> dict[str, str]:
    """Each digest or tag that may be a document of those types, or of any, with the type that it is listed as."""
    # The API, the shared index and our own tags all count: a registry that gained the API may not list older documents.
    referrers = repository.referrers(subject)
    shared = _shared_index(repository, subject)
    places = {}
    for entry in [*(referrers or ()), *(shared or ())]:
        if media_types is None or entry.artifact_type in (*media_types, *_UNKNOWN_TYPES):
            places[entry.digest] = entry.artifact_type
    tags_of_listed = {_own_tag(subject, digest) for digest in places}
    for tag in _own_tags(repository, subject, may_be_hidden=referrers is not None):
        if tag not in tags_of_listed:
            places[tag] = ""
    _check_count(len(places), subject)
    return places


def _check_count(count: int, subject: str) -> None:
    if count > limits.ATTACHMENTS:
        raise limits.exceeded(f"{subject} has more than {limits.ATTACHMENTS} documents attached")


def _shared_tag(subject: str) -> str:
    return subject.replace(":", "-")


def _own_tag(subject: str, digest: str) -> str:
    return f"{_shared_tag(subject)}.kiln-{digest[7:39]}"


def _own_tags(repository: Repository, subject: str, *, may_be_hidden: bool = False) -> list[str]:
    prefix = _own_tag(subject, "")
    tags = [tag for tag in repository.tags(may_be_hidden=may_be_hidden) if tag.startswith(prefix)]
    _check_count(len(tags), subject)
    return tags


def _give_own_tag(repository: Repository, subject: str, document: OciManifest) -> str:
    """The tag is made from the content. So if it is there, or appears meanwhile and cannot move, all is well."""
    tag = _own_tag(subject, document.digest)
    if not repository.has(tag):
        repository.move(tag, document)
    return document.digest


def _shared_index(repository: Repository, subject: str) -> list[Descriptor] | None:
    """None if the tag names something else, or is withheld. Some registries take it for the subject's digest."""
    try:
        index = repository.find(_shared_tag(subject))
    except WithheldError:
        return None
    if index is None:
        return []
    return index.contents.manifests if index.digest != subject else None


def _complete_shared_index(repository: Repository, subject: str) -> None:
    """Every writer looks again after it has written, so the last one puts back what it dropped."""
    for attempt in range(_ATTEMPTS):
        time.sleep(random.random() * max(0, attempt - 1) / 4)
        entries = _shared_index(repository, subject)
        if entries is None:
            return
        lacking = list(_unlisted_artifacts(repository, subject, entries))
        if not lacking:
            return
        manifests = [entry.model_dump(by_alias=True, exclude_unset=True) for entry in entries] + lacking
        try:
            repository.put(OciManifest.of(OCI_INDEX, manifests=manifests), _shared_tag(subject))
        except OvertakenError:
            continue
        except RefusedError as error:
            if error.is_by_rule:  # It takes no index, or moves no tag.
                return
            raise


def _unlisted_artifacts(
    repository: Repository, subject: str, entries: list[Descriptor]
) -> Iterator[dict[str, object]]:
    listed = {_own_tag(subject, entry.digest) for entry in entries}
    for tag in _own_tags(repository, subject):
        if tag in listed:
            continue
        with suppress(WithheldError):
            found = repository.find(tag)
            if found and found.contents.subject:
                yield found.descriptor | found.contents.model_dump(by_alias=True, include=_REPEATED_IN_LISTS)
