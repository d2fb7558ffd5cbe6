"""What this machine remembers: every test of an image, and the last build of each device file."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from pydantic import ValidationError

from vllm_kiln.devices.catalog import Device
from vllm_kiln.errors import PublishError
from vllm_kiln.evidence import ImageEvidence, Record, now
from vllm_kiln.evidence_rules import Verdict, judge, waive
from vllm_kiln.files import value_sha256, write_atomically
from vllm_kiln.paths import cache_folder


class LastBuild(Record):
    evidence: ImageEvidence
    inputs: str = ""
    """The hash of its inputs, and the options that the hash depends on."""
    base_image: str = ""
    vllm_source: str = ""


def remember_record(evidence: ImageEvidence) -> None:
    """Each record has a file of its own, so none can overwrite another."""
    text = evidence.model_dump_json()
    write_atomically(_records_folder(evidence.id) / f"{value_sha256(text)[:16]}.json", text)


def read_records(*image_ids: str) -> tuple[list[ImageEvidence], list[PublishError]]:
    """The records that can be read, and an error for each other one."""
    records, unreadable = [], []
    folders = [_records_folder(image_id) for image_id in image_ids if image_id]
    for path in sorted(path for folder in folders for path in folder.glob("*.json")):
        try:
            records.append(ImageEvidence.model_validate_json(path.read_bytes()).unaccepted())
        except (OSError, ValidationError):
            unreadable.append(
                PublishError(
                    f"Its record {path} cannot be read, and may be that of a failure.",
                    "Build a new image with --no-cache. Or, if you know which test that was and it passes "
                    "now, delete the file.",
                )
            )
    return records, unreadable


def local_verdict(*image_ids: str, also: Iterable[ImageEvidence] = ()) -> Verdict:
    records, unreadable = read_records(*image_ids)
    return judge([*records, *also], unreadable=unreadable)


def remember_waiver(verdict: Verdict, reason: str | None) -> None:
    if reason and (record := waive(verdict, reason, now())):
        remember_record(record)


def remember_build(device: Device, build: LastBuild) -> None:
    write_atomically(_build_path(device, device.rehearsal), build.model_dump_json())


def last_build(device: Device, *, rehearsal: bool = False) -> LastBuild | None:
    """A failed or unfinished one too, so that an older image is never published in its place."""
    path = _build_path(device, rehearsal)
    try:
        return LastBuild.model_validate_json(path.read_bytes()) if path.exists() else None
    except (OSError, ValidationError):
        raise _unreadable_build(path, device) from None


def last_build_by_name(device: Device) -> ImageEvidence | None:
    """The first release kept one build for each name, so this may be another project's."""
    path = cache_folder("builds") / f"{device.name}.json"
    try:
        return ImageEvidence.model_validate_json(path.read_bytes()) if path.exists() else None
    except (OSError, ValidationError):
        raise _unreadable_build(path, device) from None


def _unreadable_build(path: Path, device: Device) -> PublishError:
    return PublishError(
        f"{path}, the record of the last build of {device.name}, cannot be read.",
        f"Run `build --device {device.name}` again.",
    )


def _records_folder(image_id: str) -> Path:
    return cache_folder("records") / value_sha256(image_id)[:32]


def _build_path(device: Device, rehearsal: bool) -> Path:
    project = value_sha256(str(device.file))[:16]
    return cache_folder("rehearsals" if rehearsal else "builds") / f"{device.name}.{project}.json"
