"""Take the patches that a new release already has out of a device. Their files stay where they are."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from packaging.version import Version

from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.reading import merge, read_spec
from vllm_kiln.devices.schema import Spec
from vllm_kiln.devices.values import patch_id
from vllm_kiln.devices.variants import with_keys
from vllm_kiln.errors import KilnError, UsageError
from vllm_kiln.patching.checking import PatchFinding, PatchReport
from vllm_kiln.upgrading.editing import with_entry, without_patch
from vllm_kiln.upgrading.moving import followers

FLAG = "--drop-upstream-patches"


def droppable(findings: Sequence[PatchFinding]) -> list[str]:
    """A built-in patch that is upstream fails no build, and needs no edit."""
    return [found.id for found in findings if found.status == "upstream" and found.fails_build]


def with_offer(error: KilnError, findings: Sequence[PatchFinding]) -> KilnError:
    if ids := droppable(findings):
        offer = f"The new release already has {', '.join(ids)}. To drop that from the device, give {FLAG}."
        error.remedy = f"{offer}\n{error.remedy}".strip()
    return error


def after_dropping(report: PatchReport, *, is_asked: bool) -> tuple[PatchReport, list[str]]:
    """Also the ids that are dropped. An upstream patch changes no file, so the others fare the same without it."""
    ids = droppable(report.patches) if is_asked else []
    findings = [
        found.model_copy(update={"fails_build": False})
        if found.id in ids and found.status == "upstream"
        else found
        for found in report.patches
    ]
    return report.model_copy(update={"patches": findings}), ids


def without_patches(device: Device, content: bytes, ids: Collection[str]) -> tuple[Device, bytes]:
    """The device and the content of its file. A parent's file is never edited."""
    if not ids:
        return device, content
    name = str(device.file)
    listed = read_spec(device.file)[0].vllm
    inherited = _inherited_ids(device) - set(map(patch_id, listed.remove_patches))
    gone = set()
    for entry in _entries(device, ids):
        gone.add(entry)
        if entry in listed.patches:
            content = without_patch(content, patch_id(entry), name)
        # A parent's patch of the same name would otherwise come back.
        if entry not in listed.patches or patch_id(entry) in inherited:
            content = with_entry(content, "remove_patches", patch_id(entry), name)
    kept = [entry for entry in device.spec.vllm.patches if entry not in gone]
    device = with_keys(device, "vllm", patches=kept)
    return replace(device, own_patches=device.own_patches - gone), content


def refuse_if_still_needed(device: Device, ids: Collection[str], catalog: Catalog) -> None:
    """A child with a version of its own does not move, so it would lose the fix."""
    entries = set(_entries(device, ids))
    if not entries:
        return
    moving = followers(device, catalog)
    for name in catalog.names():
        needed: set[str] = set()
        with suppress(UsageError):  # A broken file is reported when its own device is asked for.
            child = catalog.load(name)
            vllm = child.spec.vllm
            is_behind = vllm.commit or Version(vllm.version) < Version(device.spec.vllm.version)
            if is_behind and name not in moving and device.file in child.chain[1:]:
                needed = entries.intersection(child.spec.vllm.patches)
                for file in child.files[: child.files.index(device.file)]:
                    needed -= set(read_spec(file)[0].vllm.patches)
        if needed:
            raise UsageError(
                f"{name} inherits {', '.join(sorted(map(patch_id, needed)))} from {device.name} and stays on "
                f"vLLM {vllm.commit or vllm.version}, so it would lose that change.",
                f"List the patch in {child.file} too, or upgrade {name} first.",
            )


def _entries(device: Device, ids: Collection[str]) -> list[str]:
    return [entry for entry in device.source_patches if patch_id(entry) in ids]


def _inherited_ids(device: Device) -> set[str]:
    spec = Spec()
    for file in reversed(device.files[1:]):
        spec = merge(spec, read_spec(file)[0], [])
    return set(map(patch_id, spec.vllm.patches))
