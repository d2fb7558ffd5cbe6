"""What this machine remembers: every test of an image, and the last builds of each device file."""

from __future__ import annotations

import fcntl
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from vllm_kiln._util.cache import Cache
from vllm_kiln._util.files import replacing, value_sha256, write_atomically
from vllm_kiln._util.platforms import PLATFORMS, Platform
from vllm_kiln._util.tables import Record
from vllm_kiln.devices.device import Device
from vllm_kiln.errors import PublishError
from vllm_kiln.evidence.records import Evidence, now
from vllm_kiln.evidence.rules import Verdict, judge, waive

if TYPE_CHECKING:
    from vllm_kiln.engine.client import Engine, Image

_OUR_IMAGES = "vllm-kiln/"
_UNREADABLE_REMEDY = (
    "Build a new image: use --no-cache, with another SOURCE_DATE_EPOCH. "
    "Or, if you know which test that was and it passes now, delete the file."
)
_TAG_ENDINGS = ("", *(f"-{platform.architecture}" for platform in PLATFORMS))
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
        records = list(also)
        unreadable = []
        paths: list[Path] = []
        for image_id in filter(None, image_ids):
            paths += self._folder(image_id).glob("*.json")
        for path in sorted(paths):
            try:
                records.append(Evidence.model_validate_json(path.read_bytes()).unaccepted())
            except (OSError, ValidationError):
                problem = f"Its record {path} cannot be read, and may be that of a failure."
                unreadable.append(PublishError(problem, _UNREADABLE_REMEDY))
        record = waive(judge(records), waiver, now()) if waiver else None
        if record:
            self.remember(record)
            records.append(record.unaccepted())
        return judge(records, unreadable=unreadable)

    def remember_build(self, device: Device, build: LastBuild, platform: Platform) -> None:
        """It becomes the last build for its platform, and the newest for any."""
        text = build.model_dump_json()
        if build.evidence.id:
            write_atomically(self._origin_path(build.evidence.id), text)
        self._file_newest_by_platform(device)
        write_atomically(self._build_path(device, device.rehearsal, platform), text)
        write_atomically(self._build_path(device, device.rehearsal), text)

    def _file_newest_by_platform(self, device: Device) -> None:
        """Earlier releases kept only the newest build. A build for another platform must not make us forget it."""
        for platform in PLATFORMS:
            path = self._build_path(device, device.rehearsal, platform)
            if path.exists():
                continue
            with suppress(PublishError):  # A damaged record is replaced.
                build = self.last_build(device, rehearsal=device.rehearsal, platform=platform)
                if build:
                    write_atomically(path, build.model_dump_json())

    def last_build(
        self, device: Device, *, rehearsal: bool = False, platform: Platform | None = None
    ) -> LastBuild | None:
        """For that platform, or the newest for any.

        A failed or unfinished build counts too, so that an older image is never published in its place.
        """
        build = _read_build(self._build_path(device, rehearsal, platform), device)
        if build or platform is None:
            return build
        newest = self.last_build(device, rehearsal=rehearsal)
        return newest if newest and newest.evidence.platform == str(platform) else None

    @contextmanager
    def mark_as_building(self, device: Device) -> Iterator[ExitStack]:
        """The mark is a locked file, and the kernel drops the lock however the process ends.

        To remove the mark before the block ends, close the value that is yielded.
        """
        path = self.cache.folder("building") / f"{_stem(device)}.{uuid.uuid4().hex}"
        with ExitStack() as mark:
            if not device.rehearsal:  # A rehearsal says nothing of the device's own state.
                mark.enter_context(self.cache.swept_if_killed("path", str(path)))
                mark.callback(path.unlink, missing_ok=True)
                fcntl.flock(mark.enter_context(path.open("w")), fcntl.LOCK_EX)
            yield mark

    def is_building(self, device: Device) -> bool:
        for path in self.cache.root.glob(f"building/{_stem(device)}.*"):
            with suppress(FileNotFoundError), path.open() as mark:
                try:
                    fcntl.flock(mark, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    return True
        return False

    def build_of(self, image_id: str, device: Device) -> LastBuild | None:
        """The last build here that gave this image."""
        return _read_build(self._origin_path(image_id), device)

    def has_built(self, device: Device) -> bool:
        return any(self.cache.root.glob(f"builds/{_stem(device)}.json"))

    def last_built_ids(self) -> set[str]:
        """Of every device and rehearsal, for each platform."""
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

    def _build_path(self, device: Device, rehearsal: bool, platform: Platform | None = None) -> Path:
        ending = f".{platform.architecture}.json" if platform else ".json"
        return self.cache.folder("rehearsals" if rehearsal else "builds") / f"{_stem(device)}{ending}"


def _stem(device: Device) -> str:
    """Two projects may have devices of one name, so the file's path counts too."""
    return f"{device.name}.{value_sha256(str(device.file))[:16]}"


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


def latest_tag(engine: Engine, device: Device, platform: Platform) -> str:
    """`latest` names an image for the engine's own platform. Another's is `latest-arm64` or `latest-amd64`."""
    if str(platform) == engine.platform:
        return f"{device.repository}:latest"
    return f"{device.repository}:latest-{platform.architecture}"


def mark_as_held(engine: Engine, image_id: str) -> None:
    """The local `latest` tag never names a blocked image. While its image is blocked, the tag is called `held`."""
    for ending in _TAG_ENDINGS:
        for repository in _repositories_with_tag(engine, image_id, f"latest{ending}"):
            engine.tag(image_id, f"{repository}:held{ending}")
            engine.untag(f"{repository}:latest{ending}")


def restore_latest(engine: Engine, image_id: str) -> None:
    for ending in _TAG_ENDINGS:
        for repository in _repositories_with_tag(engine, image_id, f"held{ending}"):
            latest = f"{repository}:latest{ending}"
            if not engine.find(latest):  # A build since then has taken `latest`, and keeps it.
                engine.tag(image_id, latest)
                engine.untag(f"{repository}:held{ending}")


def _repositories_with_tag(engine: Engine, image_id: str, tag: str) -> list[str]:
    image = engine.find(image_id)
    names = image.tags if image else ()
    ours = [name for name in names if name.startswith(_OUR_IMAGES)]
    return [name.removesuffix(f":{tag}") for name in ours if name.endswith(f":{tag}")]


def held_image(engine: Engine, reference: str) -> Image | None:
    """The image that `reference` named before it failed, so that the same command can test it again."""
    repository, _, tag = reference.partition(":")
    tag = tag or "latest"
    ending = tag.removeprefix("latest")
    if repository.startswith(_OUR_IMAGES) and tag.startswith("latest") and ending in _TAG_ENDINGS:
        return engine.find(f"{repository}:held{ending}")
    return None
