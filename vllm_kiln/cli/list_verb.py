from __future__ import annotations

import argparse
import json
from typing import Any

from vllm_kiln.devices.catalog import Catalog, Device
from vllm_kiln.devices.values import patch_id


def run(arguments: argparse.Namespace) -> int:
    devices = [_facts(device) for device in Catalog(arguments.images).select(["all"])]
    if arguments.json:
        print(json.dumps(devices, indent=2))
        return 0
    rows = [("DEVICE", "VLLM", "NEEDS FROM YOU", "DESCRIPTION")]
    rows += [
        (device["name"], device["vllm"], device["needs"] or "nothing", device["description"])
        for device in devices
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    return 0


def _facts(device: Device) -> dict[str, Any]:
    spec = device.spec
    return {
        "name": device.name,
        "description": spec.description,
        "built_in": device.built_in,
        "extends": [file.parent.name for file in device.chain[1:]],
        "vllm": spec.vllm.version,
        "base": spec.base.image or spec.base.os_image,
        "hardware": spec.hardware.name,
        "rehearsable": bool(spec.rehearsal.stand_in),
        "conda": spec.base.conda,
        "patches": [patch_id(entry) for entry in spec.vllm.patches],
        "needs": _needs(device),
    }


def _needs(device: Device) -> str:
    base = device.spec.base
    return (
        "" if not base.image else "access to its base image" if base.pull else "the vendor's base image file"
    )
