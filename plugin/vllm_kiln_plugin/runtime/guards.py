"""Stops a server that would otherwise run without its patches."""

from __future__ import annotations

import os
import sys
from importlib.metadata import EntryPoint, entry_points

from .. import portable
from . import index, registry
from .errors import PatchError, describe
from .stopping import stop

HOOK_MISSING = (
    "the image has runtime patches, but Python did not run vllm_kiln_plugin.pth. "
    "That file is gone from site-packages, or Python was started with -S"
)


def vendor_platforms() -> list[EntryPoint]:
    found = entry_points(group="vllm.platform_plugins")
    return [point for point in found if not point.module.startswith("vllm_kiln_plugin")]


def vendor_plugins() -> list[EntryPoint]:
    """The general plugins of the packages that bring a platform."""
    vendors = {_package(point.module) for point in vendor_platforms()}
    return [
        point for point in entry_points(group="vllm.general_plugins") if _package(point.module) in vendors
    ]


def _package(module: str) -> str:
    return module.partition(".")[0]


def is_hooked() -> bool:
    return "vllm_kiln_plugin.startup" in sys.modules


def require_hook() -> None:
    """The `vllm.general_plugins` entry point. It patches nothing: by now that would be too late."""
    if is_hooked() or registry.is_switched_off():
        return
    try:
        entries, _ = index.read(index.default_home())
    except PatchError as error:
        stop(str(error))
    if entries:
        stop(HOOK_MISSING)


def require_vendor_plugins() -> None:
    """A vendor's patches are in its general plugins, and vLLM only logs one that cannot be imported."""
    if os.environ.get(portable.SWITCH) == "1":
        return
    allowed = os.environ.get("VLLM_PLUGINS")
    for point in vendor_plugins():
        try:
            if allowed is None or point.name in allowed.split(","):
                point.load()
        except Exception as error:
            stop(f"the vendor's plugin {point.name} cannot be imported: {describe(error)}")


def require_patches(role: str | None) -> None:
    """No set may have failed, and none that names `role` may still be armed."""
    for name, armed in registry.armed.items():
        state, detail = armed.status()
        if state == "failed":
            stop(f"runtime patch {name} failed: {detail}")
        if state != "armed" or role not in armed.entry.processes:
            continue
        hidden = _hidden_packages().intersection(map(_package, armed.waiting_for()))
        if not hidden:
            stop(f"runtime patch {name} is needed in the {role} process, but {detail}")
        armed.entry.skipped = f"portable mode does not load {', '.join(sorted(hidden))}"


def _hidden_packages() -> set[str]:
    if os.environ.get(portable.SWITCH) != "1":
        return set()
    return {_package(point.module) for point in vendor_platforms()}
