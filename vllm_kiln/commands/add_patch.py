"""Save a pull request, a commit or a diff beside a device file, and list it there."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.commands.options import AddPatchOptions
from vllm_kiln.commands.workspace import Workspace
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.reading import read_spec
from vllm_kiln.devices.values import patch_id
from vllm_kiln.errors import UsageError
from vllm_kiln.locking.device_locks import Locker
from vllm_kiln.patching.adding import added_earlier, check_fit, free_file
from vllm_kiln.patching.drafts import Draft, draft_patch, left_out
from vllm_kiln.patching.origins import Origin, download_diff, origin_of_change
from vllm_kiln.upgrading.editing import check_writable, content_of, with_entry, written


@dataclass(frozen=True)
class AddedPatch:
    status: Literal["added", "updated", "current"]
    file: Path
    device_file: Path
    origin: str
    package: str = ""
    version: str = ""
    """Of the release that it fits. It is empty if the patch was not checked."""
    changed: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """The files outside the package whose changes no image gets."""


def add_patch(workspace: Workspace, name: str, address: str, options: AddPatchOptions) -> AddedPatch:
    origin = origin_of_change(address)
    device = workspace.catalog.one(name)
    _refuse_built_in(device)
    _check_header_values(options.target, options.drop)
    locker = Locker(device, parse_platform(options.platform), workspace.site)
    listing = device.file.read_bytes()
    earlier = added_earlier(device, origin, reverse=options.reverse, target=options.target)
    with workspace.progress.step(f"Download {origin.page}", "download"):
        reply = download_diff(origin, workspace.site)
    draft = draft_patch(origin, reply, reverse=options.reverse, target=options.target)

    if earlier:
        file = earlier
        saved = Draft.of_file(file.read_bytes())
        if saved.diff == draft.diff:
            return AddedPatch("current", file, device.file, origin.page)
        _check_may_update(device, file, origin, is_asked=options.update)
        draft = replace(saved, diff=draft.diff).dropping(options.drop)
        edited = listing
    else:
        draft = draft.dropping(options.drop)
        file = free_file(device, f"revert-{origin.name}" if options.reverse else origin.name, draft)
        edited = with_entry(listing, "patches", file.name, str(device.file))

    before = {file: content_of(file), device.file: listing}
    for path in before:
        check_writable(path)
    outside = left_out(draft, patch_id(file.name), origin)
    fit = check_fit(locker, file, draft, origin, reverse=options.reverse, base_image=options.base_image)
    with written({file: draft.content, device.file: edited}, before):
        workspace.catalog.one(name)  # If the device no longer loads, both files are put back.
    for warning in fit.warnings:
        workspace.progress.note(f"warning: {warning}")
    status: Literal["added", "updated"] = "updated" if earlier else "added"
    return AddedPatch(status, file, device.file, origin.page, fit.package, fit.version, fit.changed, outside)


def _refuse_built_in(device: Device) -> None:
    if device.built_in:
        raise UsageError(
            f"{device.name} is built in, so its file is not edited.",
            f'Write extends = "{device.name}" in my-images/team/device.toml, and run this again with '
            "`--images my-images --device team`.",
        )


def _check_header_values(target: str, patterns: Sequence[str]) -> None:
    if target and not target.isidentifier():
        raise UsageError(f"--target {target!r} is not an import name.", "Give one such as vllm_ascend.")
    for pattern in patterns:
        if not (pattern.strip() and pattern.isprintable()):
            raise UsageError(f"--drop {pattern!r} is not a path.", "Give one such as 'requirements/*'.")


def _check_may_update(device: Device, file: Path, origin: Origin, *, is_asked: bool) -> None:
    """The saved diff has been reviewed, and may have been edited. It is replaced only on request."""
    problem = f"{origin.page} now differs from {file}, which was saved from it."
    if str(file) not in read_spec(device.file)[0].vllm.patches:
        raise UsageError(
            problem, f"{device.name} inherits that patch. Update it in the device that lists it."
        )
    if not is_asked:
        raise UsageError(problem, "Nothing was changed. To replace the saved diff, give --update.")
