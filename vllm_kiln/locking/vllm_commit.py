"""Turn `vllm.commit` into a full id, a version and one locked wheel."""

import zipfile
from collections.abc import Iterable
from datetime import date
from pathlib import Path

from packaging.version import Version

from vllm_kiln._util.files import value_sha256, write_atomically
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.reading import inconsistencies, read_spec
from vllm_kiln.devices.variants import with_built_commit
from vllm_kiln.downloads.store import Store
from vllm_kiln.downloads.vllm_commits import CommitWheel, built_commit
from vllm_kiln.errors import UsageError
from vllm_kiln.locking.lock_file import BaseContents, Lock
from vllm_kiln.locking.python_files import best_wheel
from vllm_kiln.locking.vllm_source import check_wheel_version
from vllm_kiln.site.addresses import without_login
from vllm_kiln.site.site import Site

# A wheel that was built to be reproducible has a made-up date, such as 1980.
_VLLMS_FIRST_YEAR = 2023


def on_its_commit(device: Device, locks: Iterable[Lock], site: Site) -> Device:
    """A lock that has the commit answers with no network."""
    typed = device.spec.vllm.commit
    if not typed or device.commit_is_resolved:
        return device
    known = next((lock.inputs for lock in locks if lock.inputs.vllm_commit.startswith(typed)), None)
    if known:
        resolved = with_built_commit(device, known.vllm_commit, known.vllm_version)
    else:
        built = built_commit(typed, Store(site))
        resolved = with_built_commit(device, built.id, built.version)
    _check_written_version(resolved)
    problem = next(inconsistencies(resolved.spec), None)
    if problem:
        raise UsageError(f"{device.file}: {problem}")
    return resolved


def _check_written_version(device: Device) -> None:
    """An inherited version gives way to the commit. One that stands beside the commit must be true."""
    version = device.spec.vllm.version
    for file in device.files:
        written = read_spec(file)[0].vllm
        if not written.commit:
            continue
        if written.version and Version(written.version) != Version(version):
            raise UsageError(
                f"{file}: vllm.version is {written.version}, but the commit {written.commit} is vLLM {version}.",
                "Remove vllm.version. The commit decides the version.",
            )
        return


def lock_commit_wheel(commit: str, base: BaseContents | None, platform: str, store: Store) -> CommitWheel:
    """With no `base`, the image's Python is not known yet, and any wheel for the platform will do."""
    offers = built_commit(commit, store).wheels
    if base:
        offer = best_wheel(offers, base, platform)
    else:
        machine = parse_platform(platform).machine
        offer = next(
            (other for other in offers if other.file.endswith((f"_{machine}.whl", "-any.whl"))), None
        )
    if offer is None:
        python = f"Python {base.python} on " if base else ""
        raise UsageError(
            f"The commit {commit} has no wheel for {python}{platform}, only "
            f"{', '.join(other.file for other in offers)}.",
            "Its other wheels may still be building. Wait, or choose an earlier commit.",
        )
    # The index gives no hash. The note saves a second download of some hundred megabytes.
    note = store.site.cache.folder("commit-wheels") / value_sha256(without_login(offer.address))
    sha256 = note.read_text(encoding="utf-8") if note.exists() else ""
    if not (sha256 and store.contains(sha256)):
        sha256 = store.download(offer.address, None)
        check_wheel_version(store.path(sha256), offer.file, [offer.version], "Use another mirror.")
        write_atomically(note, sha256)
    return CommitWheel(name="vllm", version=offer.version, file=offer.file, sha256=sha256, commit=commit)


def build_date(wheel: Path) -> date | None:
    """The index gives no dates, so the date limit goes by the day on which the wheel's files were packed."""
    with zipfile.ZipFile(wheel) as archive:
        year, month, day = max(entry.date_time[:3] for entry in archive.infolist())
    return date(year, month, day) if year >= _VLLMS_FIRST_YEAR else None
