"""Build, prove and publish vLLM serving images. Only what this module exports is public."""

import importlib
from typing import TYPE_CHECKING, Any

from vllm_kiln._util.version import __version__ as __version__
from vllm_kiln.errors import BuildError, KilnError, PublishError, SmokeError, UnavailableError, UsageError

if TYPE_CHECKING:
    from vllm_kiln._util.progress import Event
    from vllm_kiln.api import Kiln
    from vllm_kiln.devices.device import Device
    from vllm_kiln.engine.client import Image
    from vllm_kiln.evidence.comparisons import Comparison
    from vllm_kiln.evidence.records import Evidence
    from vllm_kiln.locking.lock_file import Lock
    from vllm_kiln.planning.plan import Plan
    from vllm_kiln.publishing.releases import Release

__all__ = ["Comparison", "Device", "Event", "Evidence", "Image", "Kiln", "Lock", "Plan", "Release"]
__all__ += ["BuildError", "KilnError", "PublishError", "SmokeError", "UnavailableError", "UsageError"]

_MODULE_OF = {
    "Comparison": "evidence.comparisons",
    "Device": "devices.device",
    "Event": "_util.progress",
    "Evidence": "evidence.records",
    "Image": "engine.client",
    "Kiln": "api",
    "Lock": "locking.lock_file",
    "Plan": "planning.plan",
    "Release": "publishing.releases",
}


def __getattr__(name: str) -> Any:
    """Each class is loaded on first use, since the bootstrap imports this package before any library is installed."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"vllm_kiln.{_MODULE_OF[name]}"), name)
