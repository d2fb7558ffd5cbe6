"""The tool's own code that goes into a build: the plugin, and the scripts of in_image/."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from vllm_kiln._util import paths
from vllm_kiln._util.files import source_files
from vllm_kiln.planning.context import Input, write_folder

# The other scripts that each one imports.
_IMPORTS = {
    "adopt_base.py": ("list_contents.py", "probe_base.py", "record_protected.py"),
    "capture_changes.py": ("layer_stream.py",),
    "compile_bytecode.py": ("source_times.py",),
    "compile_kernels.py": ("install_packages.py",),
    "install_conda.sh": ("compile_bytecode.py", "strip_symbols.py"),
    "install_files.py": ("compile_bytecode.py",),
    "install_packages.py": ("compile_bytecode.py", "record_protected.py", "strip_symbols.py"),
    "install_tree.py": ("compile_bytecode.py",),
    "layer_stream.py": ("layer_packing.py", "source_times.py", "tree_changes.py"),
    "record_protected.py": ("probe_base.py",),
    "stage_changes.py": ("tree_changes.py",),
}


def scripts(*names: str) -> dict[str, Input]:
    """Those of in_image/, with all that they import."""
    found: dict[str, Input] = {}
    for name in names:
        found[name] = (paths.IN_IMAGE_SCRIPTS / name).read_bytes()
        found.update(scripts(*_IMPORTS.get(name, ())))
    return found


def plugin_sources() -> dict[str, bytes]:
    files = source_files(paths.PLUGIN)
    return {name: path.read_bytes() for name, path in files.items() if not name.startswith("patches/")}


def part_of_plugin(sources: Mapping[str, bytes], part: str) -> dict[str, Input]:
    """Only what a step runs goes into it, so that an edit elsewhere in the plugin leaves it alone."""
    prefix = f"vllm_kiln_plugin/{part}"
    files = {name: content for name, content in sources.items() if name.startswith(prefix)}
    return {**files, "vllm_kiln_plugin/__init__.py": b""}


def plugin_wheel(sources: Mapping[str, bytes]) -> bytes:
    from hatchling.builders.wheel import WheelBuilder  # It is slow to import.

    with tempfile.TemporaryDirectory() as folder:
        # A copy, because hatchling obeys whatever .gitignore it finds above the source.
        write_folder({**sources, ".gitignore": b""}, Path(folder))
        (wheel,) = WheelBuilder(folder).build(directory=folder, versions=["standard"])
        return Path(wheel).read_bytes()
