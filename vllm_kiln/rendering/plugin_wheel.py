"""The plugin's wheel, built once for each state of its source."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from vllm_kiln import paths
from vllm_kiln.downloads.seals import is_intact, seal
from vllm_kiln.files import value_sha256
from vllm_kiln.leftovers import scratch_folder
from vllm_kiln.rendering.context import HeldFile, identity, write_folder


def plugin_wheel(sources: Mapping[str, bytes]) -> HeldFile:
    """It is known by its sources, since its own bytes depend on the machine's zlib."""
    key = value_sha256({name: identity(content) for name, content in sources.items()})
    wheel = paths.cache_folder("plugin") / f"{key[:16]}.whl"
    if not is_intact(wheel):
        from hatchling.builders.wheel import WheelBuilder

        with scratch_folder() as folder:
            # A copy, because hatchling obeys whatever .gitignore it finds above the source.
            write_folder({**sources, ".gitignore": b""}, folder)
            Path(
                next(iter(WheelBuilder(str(folder)).build(directory=str(folder), versions=["standard"])))
            ).replace(wheel)
        seal(wheel)
    return HeldFile(wheel.read_bytes(), made_from=key)
