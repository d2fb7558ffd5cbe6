"""Delete old candidates, and the documents that only they need. marks.py says why no release can be lost."""

import time
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime

from vllm_kiln.errors import PublishError
from vllm_kiln.evidence.rules import judge
from vllm_kiln.oci.manifests import OciManifest, digest_of
from vllm_kiln.publishing.listing import evidence_of
from vllm_kiln.publishing.marks import DELETING_SECONDS, DeletionMark, claimed_digests, deletion_marks
from vllm_kiln.publishing.tags import own_tag
from vllm_kiln.registry.attachments import documents_about
from vllm_kiln.registry.documents import upload_note
from vllm_kiln.registry.repository import Repository
from vllm_kiln.registry.snapshots import Snapshot, in_parallel
from vllm_kiln.registry.transport import RefusedError

# The tags are listed again for each batch, which must end well within DELETING_SECONDS.
_BATCH = 25


@dataclass
class Pruned:
    tags: list[str] = field(default_factory=list)
    """Those of the candidates that were deleted."""
    documents: int = 0
    kept: list[str] = field(default_factory=list)
    """A sentence for each candidate whose age is not known."""
    refusals: list[str] = field(default_factory=list)
    """What the registry would not delete."""


class Pruning:
    def __init__(self, repository: Repository, tested_before: datetime) -> None:
        self._repository = repository
        self._tested_before = tested_before
        self._fixed_tags: dict[str, str] = {}
        self._indexed: dict[str, set[str]] = {}
        self._result = Pruned()

    def run(self, *, dry_run: bool) -> Pruned:
        snapshot = Snapshot(self._repository)
        candidates = self._candidates(snapshot)
        needed = self._needed(snapshot, candidates)
        unneeded = [digest for digest in candidates if digest not in needed]
        ages = in_parallel(lambda digest: self._last_tested(snapshot, digest), unneeded)
        old = []
        for digest, tested in ages.items():
            if tested is None:
                self._result.kept.append(
                    f"{candidates[digest][0]} has no evidence to read, so it may be new."
                )
            elif tested < self._tested_before:
                old.append(digest)
        # A killed job may have deleted an image, and left its documents and its marks.
        left = [mark for mark in deletion_marks(snapshot.tags()) if mark.has_expired]
        unfinished = [mark.digest for mark in left if not snapshot.has(mark.digest)]
        doomed = list(dict.fromkeys([*old, *unfinished]))
        if dry_run:
            for digest in doomed:
                self._result.tags += candidates.get(digest, ())
                self._result.documents += len(self._documents(snapshot, digest, needed))
            return self._result
        if doomed or left:
            self._check_deletion()
        for start in range(0, len(doomed), _BATCH):
            self._delete_batch(doomed[start : start + _BATCH])
        for digest in set(snapshot.digests(mark.tag for mark in left).values()) - needed:
            self._repository.delete(digest)
        return self._result

    def _candidates(self, snapshot: Snapshot) -> dict[str, list[str]]:
        """The candidates' tags, by digest."""
        tags = [tag.name for tag in map(own_tag, snapshot.tags()) if tag and tag.kind == "candidate"]
        by_digest: dict[str, list[str]] = {}
        for tag, digest in snapshot.digests(tags).items():
            by_digest.setdefault(digest, []).append(tag)
        return by_digest

    def _needed(self, snapshot: Snapshot, candidates: Collection[str]) -> set[str]:
        """All that a tag other than a candidate's names, and all that any tagged index lists."""
        tags = []
        for name in snapshot.tags():
            tag = own_tag(name)
            is_document = name.startswith("sha256-")
            if not (is_document or name in self._fixed_tags or (tag and tag.kind == "candidate")):
                tags.append(name)
        digests = snapshot.digests(tags)
        for name, digest in digests.items():
            tag = own_tag(name)
            if tag and tag.kind == "release":  # It never moves.
                self._fixed_tags[name] = digest
        named = {*self._fixed_tags.values(), *digests.values(), *claimed_digests(snapshot.tags())}
        unread = sorted({*named, *candidates} - self._indexed.keys())
        self._indexed |= in_parallel(self._listed_by, unread)
        return named.union(*(self._indexed[digest] for digest in (*named, *candidates)))

    def _listed_by(self, digest: str) -> set[str]:
        """A manifest that is withheld raises, since it may be an index that lists anything."""
        manifest = self._repository.find(digest)
        listed = set()
        for entry in manifest.contents.manifests if manifest else ():
            listed |= {entry.digest, *self._listed_by(entry.digest)}
        return listed

    def _last_tested(self, snapshot: Snapshot, digest: str) -> datetime | None:
        """A registry does not say when an image was pushed."""
        return max((record.time for record in evidence_of(snapshot, digest).values()), default=None)

    def _check_deletion(self) -> None:
        """First with a digest that nothing has, which changes nothing. Then with a manifest that has no tag."""
        try:
            self._repository.delete(digest_of(uuid.uuid4().bytes))
            probe = self._new_note()
            self._repository.put(probe)
            self._repository.delete(probe.digest)
        except RefusedError as error:
            if not (error.is_by_rule or error.status in (401, 501)):
                raise
            raise PublishError(
                f"{self._repository.name} does not allow deletion, so nothing was changed. {error.problem}",
                "Use an account that may write and delete, or turn deletion on in the registry.",
            ) from None

    def _new_note(self) -> OciManifest:
        return upload_note(self._repository, f"vllm-kiln is deleting old candidates: {uuid.uuid4()}")

    @contextmanager
    def _marked(self, digests: Sequence[str]) -> Iterator[float]:
        """Yield the time at which deleting must end. After a failure the marks stay, so that a later run goes on."""
        deadline = time.monotonic() + DELETING_SECONDS
        note = self._new_note()
        for mark in DeletionMark.for_each(digests):
            self._repository.put(note, mark.tag)
        yield deadline
        self._repository.delete(note.digest)

    def _delete_batch(self, digests: Sequence[str]) -> None:
        with self._marked(digests) as deadline:
            snapshot = Snapshot(self._repository)
            candidates = self._candidates(snapshot)
            needed = self._needed(snapshot, candidates)
            for digest in digests:
                tested = self._last_tested(snapshot, digest)
                is_old = tested is not None and tested < self._tested_before
                if digest not in needed and (is_old or not snapshot.has(digest)):
                    documents = self._documents(snapshot, digest, needed)
                    self._delete(digest, documents, candidates.get(digest, []), deadline)

    def _documents(self, snapshot: Snapshot, digest: str, needed: Collection[str]) -> list[str]:
        """The record of a failure stays. The same image may be built again, and must then still pass that test."""
        records = evidence_of(snapshot, digest)
        unanswered = judge(records.values()).unanswered
        failures = {document for document, record in records.items() if record in unanswered}
        return list(documents_about(snapshot, digest, {*needed, *failures}))

    def _delete(self, image: str, documents: Sequence[str], tags: Sequence[str], deadline: float) -> None:
        """The image goes first, so that it is never left with only a part of its evidence."""
        self._repository.site.progress.activity(", ".join(tags) or image)
        for digest in (image, *documents):
            if time.monotonic() > deadline:
                raise PublishError(
                    "The registry deletes too slowly to go on safely.", "Run this again in an hour."
                )
            try:
                self._repository.delete(digest)
            except RefusedError as error:
                if not error.is_by_rule:
                    raise
                self._result.refusals.append(error.problem)
                return
            if digest == image:
                self._result.tags += tags
            else:
                self._result.documents += 1
