"""From a verb's options to checked plans."""

from __future__ import annotations

import argparse

from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.locking.device_locks import locked_by_default
from vllm_kiln.platforms import parse_platform
from vllm_kiln.plugin_calls import describe_patches
from vllm_kiln.progress import Progress
from vllm_kiln.rendering.plan import Plan, patch_files, plan_image


def selected_plans(arguments: argparse.Namespace, progress: Progress) -> list[Plan]:
    platform = parse_platform(arguments.platform)
    devices = Catalog(arguments.images).select(arguments.device)
    files = {file for device in devices for entry in device.spec.vllm.patches for file in patch_files(entry)}
    for patch in describe_patches(sorted(files)):
        for notice in patch["notices"]:
            progress.note(f"{patch['id']}: {notice}")
    return [plan_image(device, platform) for device in devices]


def is_locked(arguments: argparse.Namespace) -> bool:
    return locked_by_default() if arguments.locked is None else bool(arguments.locked)
