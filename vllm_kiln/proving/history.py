"""What this machine remembers: every test of an image, and the last build of each device file."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from vllm_kiln._util.cache import Cache
from vllm_kiln._util.files import replacing, value_sha256, write_atomically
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
_RECORD = re.compile(r"[0-9a-f]{32}/[0-9a-f]{16}\.json")


class LastBuild(Record):
    evidence: Evidence
    inputs: str = ""
    """The hash of its inputs, and the options that the hash depends on."""
    base_image: str = ""
    vllm_source: str = ""
    source_pin: str = ""
    """Where `vllm_source` is the local copy of an address: what that address was."""


@dataclass(frozen=True)
class History:
    """Tests are state, because forgetting a failure would release the image. Builds are cache."""

    cache: Cache

    def __post_init__(self) -> None:
        move_records_out_of(self.cache)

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
        text = build.model_dump_json()
        if build.evidence.id:
            write_atomically(self._origin_path(build.evidence.id), text)
        write_atomically(self._build_path(device, device.rehearsal), text)

    def last_build(self, device: Device, *, rehearsal: bool = False) -> LastBuild | None:
        """A failed or unfinished one too, so that an older image is never published in its place."""
        return _read_build(self._build_path(device, rehearsal), device)

    def build_of(self, image_id: str, device: Device) -> LastBuild | None:
        """The last build here that gave this image."""
        return _read_build(self._origin_path(image_id), device)

    def has_builds(self) -> bool:
        return any(self.cache.root.glob("builds/*.json"))

    def last_built_ids(self) -> set[str]:
        """Of every device and rehearsal."""
        ids = set()
        for kind in ("builds", "rehearsals"):
            for path in self.cache.root.glob(f"{kind}/*.json"):
                with suppress(ValidationError):  # Such a build cannot be published either.
                    ids.add(LastBuild.model_validate_json(path.read_bytes()).evidence.id)
        return ids

    def _folder(self, image_id: str) -> Path:
        return self.cache.state / "records" / value_sha256(image_id)[:32]

    def _origin_path(self, image_id: str) -> Path:
        return self.cache.root / "origins" / f"{value_sha256(image_id)[:32]}.json"

    def _build_path(self, device: Device, rehearsal: bool) -> Path:
        project = value_sha256(str(device.file))[:16]
        return self.cache.folder("rehearsals" if rehearsal else "builds") / f"{device.name}.{project}.json"


def move_records_out_of(cache: Cache) -> None:
    """Earlier releases kept the records of tests in the cache. One that is damaged moves too, and still blocks."""
    old_folder = cache.earlier_root / "records"
    new_folder = cache.state / "records"
    if old_folder.resolve() == new_folder.resolve():
        return
    for old in list(old_folder.glob("*/*.json")):
        name = old.relative_to(old_folder).as_posix()
        if not _RECORD.fullmatch(name):  # KILN_CACHE_DIR may hold a user's own files.
            continue
        try:
            content = old.read_bytes()
        except FileNotFoundError:  # Another run has just moved it.
            continue
        with replacing(new_folder / name) as partial:
            partial.write_bytes(content)
        old.unlink(missing_ok=True)
        with suppress(OSError):  # The folder has more records.
            old.parent.rmdir()


def _read_build(path: Path, device: Device) -> LastBuild | None:
    try:
        return LastBuild.model_validate_json(path.read_bytes()) if path.exists() else None
    except (OSError, ValidationError):
        problem = f"{path}, the record of the last build of {device.name}, cannot be read."
        raise PublishError(problem, f"Run `build --device {device.name}` again.") from None


def mark_as_held(engine: Engine, image_id: str) -> None:
    """The local `latest` tag never names a held image. While its image is held, the tag is called `held`."""
    for repository in _repositories_with_tag(engine, image_id, "latest"):
        engine.tag(image_id, f"{repository}:held")
        engine.untag(f"{repository}:latest")


def restore_latest(engine: Engine, image_id: str) -> None:
    for repository in _repositories_with_tag(engine, image_id, "held"):
        if not engine.find(f"{repository}:latest"):  # A build since then has taken `latest`, and keeps it.
            engine.tag(image_id, f"{repository}:latest")
            engine.untag(f"{repository}:held")


def _repositories_with_tag(engine: Engine, image_id: str, tag: str) -> list[str]:
    image = engine.find(image_id)
    names = image.tags if image else ()
    ours = [name for name in names if name.startswith(_OUR_IMAGES)]
    return [name.removesuffix(f":{tag}") for name in ours if name.endswith(f":{tag}")]


def held_image(engine: Engine, reference: str) -> Image | None:
    """The image that `reference` named before it failed, so that the same command can test it again."""
    repository = reference.removesuffix(":latest")
    is_latest = repository.startswith(_OUR_IMAGES) and ":" not in repository
    return engine.find(f"{repository}:held") if is_latest else None
