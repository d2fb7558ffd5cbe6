"""The labels that say where an image came from. No layer depends on them, so each build sets them anew."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass

from vllm_kiln._util.paths import INSTALLED
from vllm_kiln._util.version import __version__
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.includes import files_beside
from vllm_kiln.devices.reading import read_spec
from vllm_kiln.engine.client import OUR_LABEL, Engine, Image
from vllm_kiln.engine.loading import config_digest
from vllm_kiln.errors import UsageError
from vllm_kiln.locking.pins import loaded_tag, pin_of
from vllm_kiln.oci.images import timestamp
from vllm_kiln.oci.tars import FILE_TIME
from vllm_kiln.planning.plan import Plan
from vllm_kiln.site.site import Site

_OCI = "org.opencontainers.image"
_REVISION = f"{_OCI}.revision"
_HOTFIX_OF = "io.vllm-kiln.hotfix-of"
_LAST_SECOND = 253_402_300_799  # Of the year 9999.


@dataclass(frozen=True)
class Origin:
    created: int
    labels: Mapping[str, str]


def origin_of(engine: Engine, plan: Plan, root: Image) -> Origin:
    if (
        plan.inputs.ends_before
    ):  # A stand-in is only a base, and must stay the same from one commit to the next.
        return Origin(FILE_TIME, {OUR_LABEL: "stand-in"})
    commit, commit_time = commit_of(plan.device, engine.site) or ("", FILE_TIME)
    asked_time = source_date(engine.site.environment)
    created = commit_time if asked_time is None else asked_time
    labels = {
        OUR_LABEL: "image",
        f"{_OCI}.created": timestamp(created),
        "io.vllm-kiln.lock": plan.lock.digest if plan.lock else "",
        "io.vllm-kiln.version": __version__,
        "io.vllm-kiln.device-files": json.dumps(plan.inputs.device_file_hashes),
        # Labels are inherited, and the base's commit is not this image's.
        _REVISION: commit,
    }
    if plan.is_hotfix:
        return Origin(created, {**labels, _HOTFIX_OF: root.id})
    if _HOTFIX_OF in root.labels:
        labels[_HOTFIX_OF] = ""
    return Origin(created, {**labels, **_base_labels(engine, plan, root)})


def _base_labels(engine: Engine, plan: Plan, root: Image) -> dict[str, str]:
    name = engine.site.settings.original_reference(root.reference)
    digest = name.partition("@")[2] or _pinned_digest(plan, name, engine.site)
    if not digest:
        pin = pin_of(engine, root, name)
        digest = pin.identity if pin else config_digest(engine, root)
    if name.startswith("vllm-kiln/loaded:"):  # That tag differs from one machine to the next.
        name = loaded_tag(digest)
    return {f"{_OCI}.base.name": name.partition("@")[0], f"{_OCI}.base.digest": digest}


def _pinned_digest(plan: Plan, name: str, site: Site) -> str:
    os_pin = plan.lock.system.os_pin if plan.lock and plan.lock.system else None
    pin = os_pin or plan.locker(site).base_pin()
    return pin.identity if pin and pin.image == name and not plan.device.base_given else ""


def source_date(environment: Mapping[str, str]) -> int | None:
    text = environment.get("SOURCE_DATE_EPOCH", "").strip()
    if text and not (text.isascii() and text.isdecimal() and int(text) <= _LAST_SECOND):
        raise UsageError(
            f"SOURCE_DATE_EPOCH is {text!r}.",
            "Set it to whole seconds since 1970, such as the output of `git log -1 --format=%ct`.",
        )
    return int(text) if text else None


def commit_of(device: Device, site: Site) -> tuple[str, int] | None:
    """The commit of the device file's repository, and its time. It ends in `-dirty` if it lacks any change."""
    if site.settings.offline_commit or not shutil.which("git") or (device.built_in and INSTALLED):
        return site.settings.offline_commit
    folder = device.file.parent
    exit_code, output = site.run(["git", "log", "-1", "--no-show-signature", "--format=%H %ct"], folder)
    if exit_code:
        return None
    commit, seconds = output.split()[-2:]
    return f"{commit}-dirty" if _has_uncommitted_changes(device, site) else commit, int(seconds)


def _has_uncommitted_changes(device: Device, site: Site) -> bool:
    """An edit anywhere in the repository counts, and so does a file of the device that git does not track."""
    folder = device.file.parent
    if site.run(["git", "ls-files", "--error-unmatch", device.file.name], folder)[0]:
        return True
    if site.run(["git", "--no-optional-locks", "diff", "--quiet", "HEAD", "--"], folder)[0]:
        return True
    for file in device.users_files:
        places = [file.parent] if file in device.chain else files_beside(file, read_spec(file)[0])
        listing = [
            "git",
            "--literal-pathspecs",
            "ls-files",
            "--others",
            "--exclude-standard",
            *map(str, places),
        ]
        exit_code, untracked = site.run(listing, file.parent)
        if exit_code == 0 and untracked.strip():
            return True
    return False
