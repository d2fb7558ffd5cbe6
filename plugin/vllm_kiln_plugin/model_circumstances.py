"""What the information about a model class depends on. The build records it, and a server compares it.

The build runs this file on its own, so it imports nothing else of the plugin.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

_PLUGIN_GROUPS = ("vllm.general_plugins", "vllm.platform_plugins")


def file_hash(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def circumstances() -> dict[str, Any]:
    """The code from outside vLLM that may change its models. vLLM's own platforms all count as one."""
    platform = type(import_module("vllm.platforms").current_platform)
    name = f"{platform.__module__}.{platform.__qualname__}"
    return {"platform": "" if name.startswith("vllm.") else name, "plugins": dict(outside_plugins())}


def outside_plugins() -> Iterator[tuple[str, str]]:
    """Each one that vLLM loads, with a hash of its package's files, which a source patch changes too."""
    chosen = os.environ.get("VLLM_PLUGINS")
    for group in _PLUGIN_GROUPS:
        for point in entry_points(group=group):
            is_loaded = chosen is None or point.name in chosen.split(",")
            if is_loaded and point.dist and not point.module.startswith(("vllm.", "vllm_kiln_plugin")):
                files = point.dist.read_text("RECORD") or ""
                yield point.value, hashlib.sha256(files.encode()).hexdigest()
