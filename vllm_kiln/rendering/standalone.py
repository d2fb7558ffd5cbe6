"""Write a plan as a folder that plain `docker build` accepts."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path

from vllm_kiln import paths
from vllm_kiln.errors import UsageError
from vllm_kiln.files import source_files
from vllm_kiln.locking.device_locks import LockState, local_files
from vllm_kiln.locking.lock_file import lock_text
from vllm_kiln.rendering.context import Content, write_folder
from vllm_kiln.rendering.plan import Plan

_LISTING = ".rendered-files"


def standalone_context(plan: Plan, state: LockState) -> dict[str, Content]:
    request = {
        "inputs": state.inputs.model_dump(mode="json"),
        "lock": state.lock.model_dump(mode="json") if state.lock else None,
    }
    downloader = {
        name: path for name, path in source_files(paths.PACKAGE).items() if not name.startswith("data/")
    }
    downloading: dict[str, Content] = {
        "downloader/request.json": json.dumps(request, indent=1).encode(),
        "downloader/requirements.txt": paths.REQUIREMENTS,
        **{f"downloader/vllm_kiln/{name}": path for name, path in downloader.items()},
        **{f"downloader/local/{path.name}": path for path in local_files(plan.device)},
    }
    return {
        "Dockerfile": plan.dockerfile.encode(),
        **({} if state.inputs.adds_nothing else downloading),
        **({"plugin/lock.json": lock_text(state.lock).encode()} if state.lock and state.is_fresh else {}),
        **{name: content for layer in plan.layers for name, content in layer.files.items()},
    }


def write_context(files: dict[str, Content], folder: Path) -> None:
    """Replace what an earlier render wrote, and never anything else."""
    listing = folder / _LISTING
    ours = set(os.fsdecode(listing.read_bytes()).splitlines()) if listing.is_file() else set()
    present = source_files(folder)
    if foreign := sorted(present.keys() & files.keys() - ours):
        raise UsageError(
            f"{folder / foreign[0]} exists, and was not written by `render`.", "Choose another --out folder."
        )
    for name in present.keys() & ours:
        present[name].unlink()
    # A folder that is left behind, even empty, would be a part of the next build.
    for path in sorted(
        {folder / part for name in ours for part in (Path(name), *Path(name).parents)}, reverse=True
    ):
        if path.resolve().parent.is_relative_to(folder.resolve()):
            with suppress(OSError):
                path.rmdir()
    write_folder({_LISTING: os.fsencode("".join(f"{name}\n" for name in sorted(files))), **files}, folder)
