"""The time that `releases` takes on a repository of 5,000 tags."""

from __future__ import annotations

import tempfile
from pathlib import Path

from benchmarks.contenders import Figures, Pair, timed
from support.records import record
from support.registry import Registry
from vllm_kiln.publishing.published import attach_evidence
from vllm_kiln.publishing.tags import Tags
from vllm_kiln.registry.documents import upload_note
from vllm_kiln.registry.references import parse_repository
from vllm_kiln.registry.repository import Repository
from vllm_kiln.registry.snapshots import Snapshot, in_parallel

_RELEASES = 334
# A signed release has 15 tags. `releases` reads three of them, so the others need only exist.
_OTHER_TAGS = 12


def many_releases(pair: Pair) -> Figures:
    figures: Figures = {}
    with tempfile.TemporaryDirectory() as folder, Registry(Path(folder)) as registry:
        name = registry.new_repository()
        repository = Repository(parse_repository(name), pair.site)
        filling = Snapshot(repository)
        in_parallel(lambda number: _add_release(filling, int(number)), map(str, range(1, _RELEASES + 1)))
        with timed(figures, "seconds"):
            printed = pair.kiln("releases", name)
        figures["tags"] = len(repository.tags())
        figures["listed"] = len(printed.splitlines()) - 1
    return {"releases": figures}


def _add_release(repository: Repository, revision: int) -> None:
    names = Tags("card", "0.32.0")
    image = upload_note(repository, f"A stand-in for revision {revision}")
    others = [f"{image.digest.replace(':', '-')}.{number}" for number in range(_OTHER_TAGS)]
    for tag in (names.release(revision), names.candidate("linux/amd64", image.digest), *others):
        repository.put(image, tag)
    attach_evidence(repository, image, record("device", id=image.config_digest))
