"""What a repository holds: its releases, their aliases, and the candidates that are not released."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Literal

from packaging.version import Version
from pydantic import ValidationError

from vllm_kiln._util.tables import Record
from vllm_kiln.evidence.records import LEVELS, Evidence, Level
from vllm_kiln.evidence.rules import judge
from vllm_kiln.publishing.documents import EVIDENCE
from vllm_kiln.publishing.tags import OwnTag, own_tag
from vllm_kiln.registry.attachments import attached
from vllm_kiln.registry.repository import Repository, WithheldError
from vllm_kiln.registry.snapshots import Snapshot, in_parallel


class Contents(Record):
    """What one digest is, by its attached evidence. No signature is checked."""

    images: list[str] = []
    """The digests of an index's images."""
    platforms: list[str] = []
    commit: str = ""
    date: datetime | None = None
    """When it was first tested."""
    level: Level = "none"
    """The lowest of its platforms."""
    blocked: bool = False
    """A failed test keeps it from being released."""


class Listed(Contents):
    """A release or a candidate."""

    device: str
    kind: Literal["release", "candidate"]
    tag: str
    revision: int | None
    digest: str
    aliases: list[str]
    vllm: str


def list_releases(repository: Repository, device: str = "") -> list[Listed]:
    """By device, and then with the newest vLLM and revision first. `device` may be a glob."""
    snapshot = Snapshot(repository)
    tags = [tag for tag in map(own_tag, snapshot.tags()) if tag and fnmatchcase(tag.device, device or "*")]
    digests = snapshot.digests([tag.name for tag in tags])
    aliases: dict[str, list[str]] = {}
    for tag in tags:
        if tag.kind == "alias" and tag.name in digests:
            aliases.setdefault(digests[tag.name], []).append(tag.name)

    def tags_of(kind: str) -> list[OwnTag]:
        return [tag for tag in tags if tag.kind == kind and tag.name in digests]

    releases = tags_of("release")
    contents = _contents_of(snapshot, [digests[tag.name] for tag in releases])
    released = set(contents).union(*(found.images for found in contents.values()))
    candidates = [tag for tag in tags_of("candidate") if digests[tag.name] not in released]
    contents |= _contents_of(snapshot, [digests[tag.name] for tag in candidates])
    listed = [_entry(tag, digests[tag.name], contents, aliases) for tag in (*releases, *candidates)]
    return sorted(sorted(listed, key=_age, reverse=True), key=lambda entry: entry.device)


def _entry(
    tag: OwnTag, digest: str, contents: Mapping[str, Contents], aliases: Mapping[str, list[str]]
) -> Listed:
    return Listed(
        **dict(contents[digest]),
        device=tag.device,
        kind="release" if tag.revision else "candidate",
        tag=tag.name,
        revision=tag.revision,
        digest=digest,
        aliases=aliases.get(digest, []),
        vllm=tag.vllm,
    )


def _age(entry: Listed) -> tuple[Version, bool, int, float]:
    tested = entry.date.timestamp() if entry.date else 0
    return Version(entry.vllm), entry.revision is None, entry.revision or 0, tested


def _contents_of(repository: Repository, digests: Iterable[str]) -> dict[str, Contents]:
    return in_parallel(lambda digest: _read_contents(repository, digest), digests)


def _read_contents(repository: Repository, digest: str) -> Contents:
    """One that is gone or withheld must not keep the others from being listed."""
    with suppress(WithheldError):
        if whole := repository.find(digest):
            images = repository.images_of(whole)
            by_image = [list(evidence_of(repository, image.digest).values()) for image in images]
            return _summary([image.digest for image in images if whole.is_index], by_image)
    return Contents()


def _summary(images: list[str], by_image: Sequence[Sequence[Evidence]]) -> Contents:
    verdicts = [judge(records) for records in by_image]
    levels: list[Level] = [verdict.best.evidence if verdict.best else "none" for verdict in verdicts]
    records = sorted((record for records in by_image for record in records), key=lambda record: record.time)
    return Contents(
        images=images,
        platforms=sorted({record.platform for record in records}),
        commit=next((record.own_commit for record in records if record.own_commit), ""),
        date=records[0].time if records else None,
        level=min(levels, key=LEVELS.index, default="none"),
        blocked=any(verdict.is_blocked for verdict in verdicts),
    )


def evidence_of(repository: Repository, digest: str) -> dict[str, Evidence]:
    """Each record that can be read, by the digest of its document."""
    records = {}
    for _, document, content in attached(repository, digest, EVIDENCE, if_readable=True):
        with suppress(ValidationError):
            records[document] = Evidence.model_validate_json(content)
    return records


def release_tag_of(repository: Repository, digest: str, device: str, vllm: str = "") -> OwnTag | None:
    """The release that is that digest, or whose index has it. The newest are tried first."""
    tags = filter(None, map(own_tag, repository.tags(may_be_hidden=True)))
    releases = [tag for tag in tags if tag.revision and tag.device == device]
    if vllm:
        releases = [tag for tag in releases if Version(tag.vllm) == Version(vllm)]
    for tag in sorted(releases, key=lambda tag: (Version(tag.vllm), tag.revision), reverse=True):
        with suppress(WithheldError):
            whole = repository.find(tag.name)
            if whole and digest in (whole.digest, *(entry.digest for entry in whole.contents.manifests)):
                return tag
    return None
