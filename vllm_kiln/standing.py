"""Which of an image's records stands, and this machine's memory of its builds and their records."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from vllm_kiln.evidence import LEVELS, ImageEvidence, Level
from vllm_kiln.files import value_sha256, write_atomically
from vllm_kiln.paths import cache_folder


def standing(records: Sequence[ImageEvidence]) -> ImageEvidence | None:
    """The best pass. But a failure stands until a later run passes the test that failed."""
    passes = [record for record in records if record.evidence != "none"]
    for failure in sorted((record for record in records if record.evidence == "none"), key=lambda r: r.time):
        if not any(later.time > failure.time and later.reaches(_attempted(failure)) for later in passes):
            return failure
    return max(passes, key=lambda r: (LEVELS.index(r.evidence), r.accepted, r.time), default=None)


def _attempted(failure: ImageEvidence) -> Level:
    served = any(check.name == "health" and check.status != "skipped" for check in failure.checks)
    return "device" if failure.accelerator else "cpu" if served else "static"


def _records_folder(image_id: str) -> Path:
    return cache_folder("records", value_sha256(image_id)[:32])


def remember_record(evidence: ImageEvidence) -> None:
    text = evidence.model_dump_json()
    write_atomically(_records_folder(evidence.id) / f"{value_sha256(text)[:16]}.json", text)


def known_records(image_id: str) -> list[ImageEvidence]:
    return [record for path in sorted(_records_folder(image_id).glob("*.json")) if (record := _read(path))]


def _build_path(device: str, rehearsal: bool) -> Path:
    return cache_folder("rehearsals" if rehearsal else "builds") / f"{device}.json"


def remember_build(evidence: ImageEvidence) -> None:
    write_atomically(_build_path(evidence.device, evidence.rehearsal), evidence.model_dump_json())


def last_build(device: str, *, rehearsal: bool = False) -> ImageEvidence | None:
    """A failed one too, so that an older image is never published in its place."""
    return _read(_build_path(device, rehearsal))


def _read(path: Path) -> ImageEvidence | None:
    with suppress(OSError, ValidationError):
        return ImageEvidence.model_validate_json(path.read_bytes())
    return None
