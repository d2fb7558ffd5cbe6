"""Build, prove and publish vLLM serving images. Only what this module exports is public."""

import importlib
from typing import TYPE_CHECKING, Any

from vllm_kiln.errors import BuildError, KilnError, PublishError, SmokeError, UnavailableError, UsageError

if TYPE_CHECKING:
    from vllm_kiln.api import Device, Event, Evidence, Image, Kiln, Lock, Plan, Release

__version__ = "0.1.0"
__all__ = ["Device", "Event", "Evidence", "Image", "Kiln", "Lock", "Plan", "Release"]
__all__ += ["BuildError", "KilnError", "PublishError", "SmokeError", "UnavailableError", "UsageError"]


def __getattr__(name: str) -> Any:
    """The API is loaded on first use, since the bootstrap imports this package before any library is installed."""
    if name in __all__:
        return getattr(importlib.import_module("vllm_kiln.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
