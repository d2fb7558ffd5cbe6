"""From a verb's options to checked plans."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterator

from vllm_kiln.devices.catalog import Catalog, Device
from vllm_kiln.devices.overrides import with_base_image, with_vllm_source
from vllm_kiln.devices.rehearsal import as_rehearsal
from vllm_kiln.locking.device_locks import locked_by_default, with_local_source
from vllm_kiln.platforms import parse_platform
from vllm_kiln.plugin_calls import describe_patches
from vllm_kiln.progress import Progress
from vllm_kiln.rendering.layer_files import patch_files, source_patches
from vllm_kiln.rendering.plan import Plan, plan_image
from vllm_kiln.site.settings import Site


def selected_devices(arguments: argparse.Namespace, site: Site, progress: Progress) -> list[Device]:
    """The devices as the options change them, each with its vLLM source on this machine."""
    platform, devices = parse_platform(arguments.platform), []
    upgrade = "vllm" in map(str.lower, getattr(arguments, "upgrade_package", ()))
    catalog = Catalog(arguments.images)
    for device in _as_rehearsed(arguments, catalog, progress):
        if getattr(arguments, "vllm_source", None):
            device = with_vllm_source(device, arguments.vllm_source)
        if arguments.base_image:
            device = with_base_image(device, arguments.base_image)
        devices.append(with_local_source(device, platform, site, progress, upgrade=upgrade))
    return devices


def _as_rehearsed(arguments: argparse.Namespace, catalog: Catalog, progress: Progress) -> Iterator[Device]:
    """A device that only `all` or a glob selected is taken as it is if it has no rehearsal."""
    devices = catalog.select(arguments.device)
    selectors = [part.strip() for group in arguments.device for part in group.split(",")]
    names = [name for name in selectors if name and name.lower() != "all" and not re.search(r"[*?\[]", name)]
    named = {device.name for device in catalog.select(names)} if arguments.rehearse and names else set()
    for device in devices:
        if not arguments.rehearse:
            yield device
        elif device.name in named or (device.spec.rehearsal.stand_in and device.spec.base.image):
            yield as_rehearsal(device, catalog)
        else:
            progress.note(f"{device.name} has no rehearsal, so it is taken as it is.")
            yield device


def selected_plans(arguments: argparse.Namespace, site: Site, progress: Progress) -> list[Plan]:
    devices = selected_devices(arguments, site, progress)
    files = {file for device in devices for entry in source_patches(device) for file in patch_files(entry)}
    for patch in describe_patches(sorted(files)):
        for notice in patch["notices"]:
            progress.note(f"{patch['id']}: {notice}")
    plans = [plan_image(device, parse_platform(arguments.platform)) for device in devices]
    for notice in dict.fromkeys(notice for plan in plans for notice in plan.notices):
        progress.note(notice)
    return plans


def is_locked(arguments: argparse.Namespace, device: Device) -> bool:
    return (
        locked_by_default() and not device.overridden if arguments.locked is None else bool(arguments.locked)
    )
