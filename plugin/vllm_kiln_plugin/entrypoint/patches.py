"""Refuses to start a server that would run without our patches, or without the vendor's."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

from .. import portable
from ..runtime import guards, index, registry
from ..runtime.errors import PatchError
from . import StartError, UsageError


def confirm(environment: Mapping[str, str], home: Path) -> list[str]:
    """Returns the warnings to print."""
    warnings = _confirm_vendor_plugins(environment)
    switch = environment.get(registry.SWITCH) or "on"
    if switch not in ("on", "off"):
        raise UsageError(f"{registry.SWITCH} must be on or off, not {switch!r}.")
    declared = json.loads((home / "device.json").read_bytes()).get("runtime_patches", [])
    try:
        entries, _ = index.read(str(home))
    except PatchError as error:
        raise StartError(str(error)) from error
    installed = [entry.id for entry in entries]
    if absent := [name for name in declared if name not in installed]:
        raise StartError(f"{index.location(str(home))} lacks {', '.join(absent)}. Rebuild the image.")
    if installed and switch == "off":
        names = ", ".join(installed)
        warnings.append(f"WARNING: {registry.SWITCH}=off, so this server runs UNPATCHED, without {names}.")
    elif installed and not guards.is_hooked():
        raise StartError(f"{guards.HOOK_MISSING}. Rebuild the image.")
    return warnings


def _confirm_vendor_plugins(environment: Mapping[str, str]) -> list[str]:
    if "VLLM_PLUGINS" not in environment or environment.get(portable.SWITCH) == "1":
        return []
    allowed = environment["VLLM_PLUGINS"].split(",")
    platforms = [point.name for point in guards.vendor_platforms()]
    # Where an image has several platforms, VLLM_PLUGINS is how one is chosen.
    if platforms and set(platforms).isdisjoint(allowed):
        raise UsageError(
            f"VLLM_PLUGINS leaves out the vendor's platform plugin, {' or '.join(platforms)}, so vLLM would not "
            f"use the accelerator. Add it, unset VLLM_PLUGINS, or set {portable.SWITCH}=1 to serve on the CPU."
        )
    left_out = [point.name for point in guards.vendor_plugins() if point.name not in allowed]
    if left_out:
        return [f"WARNING: VLLM_PLUGINS leaves out the vendor's {', '.join(left_out)}."]
    return []
