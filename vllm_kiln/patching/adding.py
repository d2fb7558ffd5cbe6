"""Work out where a downloaded change goes among a device's patches, and whether it fits there."""

import os
import textwrap
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from vllm_kiln.devices.device import Device
from vllm_kiln.devices.values import built_in_patches, patch_files, patch_id
from vllm_kiln.devices.variants import with_keys
from vllm_kiln.errors import BuildError, KilnError, UsageError
from vllm_kiln.locking.device_locks import Locker
from vllm_kiln.patching.checking import PatchCheck, PatchFinding, PatchReport, describe
from vllm_kiln.patching.drafts import Draft, upstream_of
from vllm_kiln.patching.origins import Origin


@dataclass(frozen=True)
class Fit:
    package: str
    version: str
    """Of the release that the patch was tried on. It is empty if the package could not be read."""
    changed: list[str]
    warnings: list[str]


def added_earlier(device: Device, origin: Origin, *, reverse: bool, target: str) -> Path | None:
    """The device's patch from that origin, under whatever name it has now. Each `target` has its own."""
    files = [file for entry in device.source_patches for file in patch_files(entry)]
    patches = [patch for patch in describe(files) if not target or target in patch.packages]
    by_upstream = {patch.upstream: Path(patch.file) for patch in patches}
    if opposite := by_upstream.get(upstream_of(origin, reverse=not reverse)):
        raise UsageError(
            f"{device.name} has {opposite.name}, which does the opposite, so the two would cancel out.",
            "Take that patch out of vllm.patches. If it is inherited, list it in vllm.remove_patches.",
        )
    return by_upstream.get(upstream_of(origin, reverse=reverse))


def free_file(device: Device, name: str, draft: Draft) -> Path:
    """It overwrites no other file, and takes the place of no inherited patch."""
    taken = {*map(patch_id, device.spec.vllm.patches), *built_in_patches()}

    def is_free(file: Path) -> bool:
        is_same = file.is_file() and file.read_bytes() == draft.content
        return file.stem not in taken and (is_same or not os.path.lexists(file))

    names = (name if number == 1 else f"{name}-{number}" for number in count(1))
    return next(filter(is_free, (device.file.parent / f"{stem}.patch" for stem in names)))


def check_fit(
    locker: Locker, file: Path, draft: Draft, origin: Origin, *, reverse: bool, base_image: str | None
) -> Fit:
    """Try the device's patches in order, with the draft as `file`. Nothing is written beside the device."""
    device = locker.device

    def report_of(check: PatchCheck) -> PatchReport:
        return check.against_image(base_image) if base_image else check.against_releases({})

    with locker.site.cache.scratch() as scratch:
        trial = scratch / file.name
        trial.write_bytes(draft.content)
        check = PatchCheck(replace(locker, device=_with_patch(device, file, trial)))
        try:
            report = report_of(check)
            described = next(patch for patch in check.described() if patch.file == str(trial))
        except KilnError as error:
            error.problem = error.problem.replace(str(trial), origin.page)
            raise
    own = next(found for found in report.patches if found.id == described.id)
    package = described.packages[0]
    version = report.versions.get(package, "") if own.read else ""
    if own.fails_build:
        may_differ = bool(device.spec.base.image) and not base_image
        subject = f"{package} {version}".strip()
        raise _misfit(origin, own, f"{subject} in {device.name}", reverse=reverse, may_differ=may_differ)
    if not own.read and report.outages:
        raise report.outages[0]

    warnings = [] if own.read else [f"The patch is not checked until the build. {own.detail}"]
    failing = report.failing
    failed_before = {found.id for found in report_of(PatchCheck(locker)).failing} if failing else set()
    for found in failing:
        if found.id not in failed_before:
            raise BuildError(
                f"With {origin.page}, the patch {found.id} would no longer fit:\n{_indented(found)}",
                "Nothing was changed. Update or remove that patch first.",
            )
        warnings.append(f"The patch {found.id} already fails the build. See `patches check`.")
    return Fit(package, version, described.targets, warnings)


def _with_patch(device: Device, file: Path, trial: Path) -> Device:
    entries = [str(trial) if entry == str(file) else entry for entry in device.spec.vllm.patches]
    if str(trial) not in entries:
        entries.append(str(trial))
    device = with_keys(device, "vllm", patches=entries)
    return replace(device, own_patches=device.own_patches | {str(trial)})


def _indented(finding: PatchFinding) -> str:
    return textwrap.indent(finding.detail, "  ")


def _misfit(
    origin: Origin, finding: PatchFinding, subject: str, *, reverse: bool, may_differ: bool
) -> BuildError:
    if finding.status != "upstream":
        problem = f"{origin.page} does not fit {subject}, after its other patches:\n{_indented(finding)}"
        remedy = (
            "Nothing was changed. First add the changes that it builds on, "
            "or build a vLLM that is closer to it (docs/guides/upgrade.md)."
        )
    elif reverse:
        problem = f"{subject} does not have the change in {origin.page}, so there is nothing to undo."
        remedy = "Nothing was changed. To add that change, leave out --reverse."
    else:
        problem = f"{subject} already has the change in {origin.page}."
        remedy = "Nothing was changed. To undo that change, give --reverse."
    if may_differ:
        remedy += "\nThe public release was read. To check the copy in the base image, give --base-image REF."
    return BuildError(problem, remedy)
