"""Put releases in the order of their commits, which need not be the order in which their jobs ended."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from packaging.version import Version

from vllm_kiln.evidence.records import Evidence
from vllm_kiln.evidence.sources import Source
from vllm_kiln.publishing.listing import evidence_of
from vllm_kiln.publishing.tags import Tags
from vllm_kiln.registry.repository import Repository, WithheldError


@dataclass(frozen=True)
class Origin:
    """What a release was built from, and when."""

    vllm_version: Version
    source: Source | None
    """The newest commit that gave this image. After a revert, there are several."""
    first_tested: datetime
    inputs: frozenset[tuple[str, str]]
    """Each platform, with the hash of its inputs."""

    @classmethod
    def of(cls, records: Sequence[Evidence]) -> Origin:
        sources = [record.source for record in records if record.source]
        return cls(
            vllm_version=Version(records[0].vllm_version),
            source=max(sources, key=lambda source: source.position, default=None),
            first_tested=min(record.time for record in records),
            inputs=frozenset((record.platform, record.inputs) for record in records),
        )

    def has_later_commit_than(self, other: Origin) -> bool:
        if not (self.source and other.source) or self.source.commit == other.source.commit:
            return False
        return self.source.position > other.source.position

    def is_older_than(self, other: Origin) -> bool:
        """By their commits. Where those do not tell, by their vLLM and then by the time of their builds."""
        if other.has_later_commit_than(self):
            return True
        if self.has_later_commit_than(other):
            return False
        return (self.vllm_version, self.first_tested) < (other.vllm_version, other.first_tested)


def origin_at(repository: Repository, tag: str) -> Origin | None:
    """None if there is no such tag, or no evidence to read, which must not keep a fix from taking the tag."""
    records: list[Evidence] = []
    with suppress(WithheldError):
        whole = repository.find(tag)
        manifests = repository.images_of(whole) if whole else []
        for manifest in manifests:
            records += evidence_of(repository, manifest.digest).values()
    ours = [record for record in records if record.built_by_kiln and record.vllm_version]
    return Origin.of(ours) if ours else None


def last_release(repository: Repository, names: Tags, tags: Sequence[str]) -> Origin | None:
    """The newest release of that vLLM version, even if it was rolled back: the next push must not bring it back."""
    revisions = names.revisions(tags)
    if not revisions:
        return None
    alias = None
    with suppress(WithheldError):
        alias = repository.find(names.series)
    newest = None
    for revision in reversed(revisions):
        origin = origin_at(repository, names.release(revision))
        if origin and (newest is None or newest.is_older_than(origin)):
            newest = origin
        if alias is None or repository.points_at(names.release(revision), alias):
            break
    return newest
