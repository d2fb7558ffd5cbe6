"""What this machine remembers: every test of an image, and the last build of each device file."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from vllm_kiln._util.cache import Cache
from vllm_kiln._util.files import value_sha256, write_atomically
from vllm_kiln._util.tables import Record
from vllm_kiln.devices.catalog import Device
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.errors import PublishError
from vllm_kiln.evidence.records import Evidence, now
from vllm_kiln.evidence.rules import Verdict, judge, waive

_OUR_IMAGES = "vllm-kiln/"
_UNREADABLE_REMEDY = (
    "Build a new image: use --no-cache, with another SOURCE_DATE_EPOCH. "
    "Or, if you know which test that was and it passes now, delete the file."
)
_Build = TypeVar("_Build", bound=Record)


class LastBuild(Record):
    evidence: Evidence
    inputs: str = ""
    """The hash of its inputs, and the options that the hash depends on."""
    base_image: str = ""
    vllm_source: str = ""


@dataclass(frozen=True)
class History:
    cache: Cache

    def remember(self, evidence: Evidence) -> None:
        """Each record has a file of its own, so none can overwrite another."""
        text = evidence.model_dump_json()
        write_atomically(self._folder(evidence.id) / f"{value_sha256(text)[:16]}.json", text)

    def verdict(self, *image_ids: str, also: Iterable[Evidence] = (), waiver: str | None = None) -> Verdict:
        """With a `waiver`, the faults that are known so far are waived first, on record."""
        records, unreadable = list(also), []
        for path in sorted(path for it in image_ids if it for path in self._folder(it).glob("*.json")):
            try:
                records.append(Evidence.model_validate_json(path.read_bytes()).unaccepted())
            except (OSError, ValidationError):
                problem = f"Its record {path} cannot be read, and may be that of a failure."
                unreadable.append(PublishError(problem, _UNREADABLE_REMEDY))
        if waiver and (record := waive(judge(records), waiver, now())):
            self.remember(record)
            records.append(record.unaccepted())
        return judge(records, unreadable=unreadable)

    def remember_build(self, device: Device, build: LastBuild) -> None:
        write_atomically(self._build_path(device, device.rehearsal), build.model_dump_json())

    def last_build(self, device: Device, *, rehearsal: bool = False) -> LastBuild | None:
        """A failed or unfinished one too, so that an older image is never published in its place."""
        return _read_build(LastBuild, self._build_path(device, rehearsal), device)

    def has_builds(self) -> bool:
        return any(self.cache.root.glob("builds/*.json"))

    def last_built_ids(self) -> set[str]:
        """Of every device and rehearsal. Read as text, so that a record of any release counts."""
        records = (
            path for kind in ("builds", "rehearsals") for path in self.cache.root.glob(f"{kind}/*.json")
        )
        return {
            it
            for path in records
            for it in re.findall(r'"id": ?"([\w:]+)"', path.read_text(errors="replace"))
        }

    def last_build_by_name(self, device: Device) -> Evidence | None:
        """The first release kept one build for each name, so this may be another project's."""
        return _read_build(Evidence, self.cache.folder("builds") / f"{device.name}.json", device)

    def _folder(self, image_id: str) -> Path:
        return self.cache.folder("records") / value_sha256(image_id)[:32]

    def _build_path(self, device: Device, rehearsal: bool) -> Path:
        project = value_sha256(str(device.file))[:16]
        return self.cache.folder("rehearsals" if rehearsal else "builds") / f"{device.name}.{project}.json"


def _read_build(kind: type[_Build], path: Path, device: Device) -> _Build | None:
    try:
        return kind.model_validate_json(path.read_bytes()) if path.exists() else None
    except (OSError, ValidationError):
        problem = f"{path}, the record of the last build of {device.name}, cannot be read."
        raise PublishError(problem, f"Run `build --device {device.name}` again.") from None


def with_history(engine: Engine, evidence: Evidence, waiver: str | None) -> Evidence:
    """Add what this machine's other records say of the image, and make the local `latest` tag agree.

    That tag never names a held image. While its image is held, it is called `held`.
    """
    verdict = History(engine.site.cache).verdict(evidence.id, waiver=waiver)
    old, new = ("latest", "held") if verdict.is_held else ("held", "latest")
    for name in image.tags if (image := engine.find(evidence.id)) else ():
        repository, _, tag = name.rpartition(":")
        is_ours = repository.startswith(_OUR_IMAGES) and tag == old
        # A build since then has taken `latest`, and keeps it.
        if is_ours and (verdict.is_held or not engine.find(f"{repository}:latest")):
            engine.tag(evidence.id, f"{repository}:{new}")
            engine.untag(name)
    if evidence.evidence == "none":
        return evidence
    waivers = verdict.best.waivers if verdict.best else []
    return evidence.but(held=str(verdict.hold("The image") or ""), waivers=waivers)


def held_image(engine: Engine, reference: str) -> Image | None:
    """The image that `reference` named before it failed, so that the same command can test it again."""
    repository = reference.removesuffix(":latest")
    is_latest = repository.startswith(_OUR_IMAGES) and ":" not in repository
    return engine.find(f"{repository}:held") if is_latest else None
