"""Lay the command line's choices over a device."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from vllm_kiln.devices.catalog import Device
from vllm_kiln.devices.schema import VllmTree
from vllm_kiln.devices.values import PASSWORD_REFUSED
from vllm_kiln.errors import UsageError
from vllm_kiln.registry.references import refuse_password_in
from vllm_kiln.site.addresses import holds_password


def with_keys(device: Device, table: str, **keys: Any) -> Device:
    changed = getattr(device.spec, table).model_copy(update=keys)
    return replace(device, spec=device.spec.model_copy(update={table: changed}))


def with_vllm_source(device: Device, source: str) -> Device:
    """Take a path, an address, or `git+ADDRESS[@REF]` as pip writes it."""
    if "://" in source and holds_password(source):
        raise UsageError(f"--vllm-source: {PASSWORD_REFUSED}")
    if source.startswith("git+") or ("://" in source and source.endswith(".git")):
        address = source.removeprefix("git+")
        with_ref = re.fullmatch(r"(\w+://[^/]*/[^@]*)@(.+)", address)
        keys = {"git": with_ref[1], "ref": with_ref[2]} if with_ref else {"git": address}
    else:
        keys = {"url": source} if "://" in source else {"path": os.path.abspath(os.path.expanduser(source))}
    try:
        tree = VllmTree.model_validate(keys)
    except ValidationError as error:
        problem = error.errors()[0]["msg"].removeprefix("Value error, ").partition(" Paths are relative")[0]
        raise UsageError(
            f"--vllm-source: {problem}", "Give a folder, archive, wheel, URL or git+URL@REF."
        ) from None
    # The budget was set for the device's own vLLM.
    device = replace(device, spec=device.spec.model_copy(update={"size_budget": ""}))
    return replace(with_keys(device, "vllm", source=tree), overridden=True)


def with_base_image(device: Device, reference: str) -> Device:
    refuse_password_in(reference)
    device = with_keys(device, "base", image=reference, arm64_image="", pull=True)
    return replace(device, overridden=True, base_given=True)
