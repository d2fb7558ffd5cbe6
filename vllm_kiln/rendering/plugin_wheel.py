"""The plugin's wheel, built once for each state of its source."""

from __future__ import annotations

import tempfile
from pathlib import Path

from vllm_kiln import paths
from vllm_kiln.files import file_sha256, source_files, value_sha256
from vllm_kiln.rendering.context import write_folder


def plugin_wheel() -> Path:
    sources = {
        name: path for name, path in source_files(paths.PLUGIN).items() if not name.startswith("patches/")
    }
    key = value_sha256({name: file_sha256(path) for name, path in sources.items()})
    wheel = paths.cache_folder("plugin") / f"{key[:16]}.whl"
    if not wheel.exists():
        from hatchling.builders.wheel import WheelBuilder

        with tempfile.TemporaryDirectory(dir=paths.cache_folder("scratch")) as folder:
            # A copy, because hatchling obeys whatever .gitignore it finds above the source.
            write_folder({**sources, ".gitignore": b""}, Path(folder))
            Path(next(iter(WheelBuilder(folder).build(directory=folder, versions=["standard"])))).replace(
                wheel
            )
    return wheel
