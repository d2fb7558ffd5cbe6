"""Which of a lock's files each layer takes from `/downloads/<layer>/`."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vllm_kiln.locking.lock_file import Lock, LockedFile, step_layer


@dataclass(frozen=True)
class Download:
    """A locked file, the program inside one, or a text made from the lock."""

    locked: LockedFile | None = None
    is_program: bool = False
    text: str = ""

    @property
    def identity(self) -> str:
        return self.locked.sha256 if self.locked else self.text


def download_layout(lock: Lock) -> dict[str, Download]:
    layout = {}
    if lock.conda_installer:
        layout["base/micromamba"] = Download(lock.conda_installer, is_program=True)
        layout.update({f"base/{file.file}": Download(file) for file in lock.conda})
        ordered = "".join(f"file:///inputs/downloads/{file.file}\n" for file in lock.conda)
        layout["base/explicit.txt"] = Download(text=f"@EXPLICIT\n{ordered}")
        layout["base/installed.json"] = _installed(lock.base.packages)
    for layer, files in (("dependencies", lock.python), ("vllm", [lock.vllm] if lock.vllm else [])):
        if lock.python_installer:
            layout[f"{layer}/uv"] = Download(lock.python_installer, is_program=True)
        layout.update({f"{layer}/packages/{file.file}": Download(file) for file in files})
    layout["dependencies/installed.json"] = _installed({file.name: file.version for file in lock.python})
    layout.update({f"vllm/build-packages/{file.file}": Download(file) for file in lock.vllm_build})
    for step, file in lock.step_files():
        layer = step_layer(step.number)
        layout[f"{layer}/uv"] = Download(lock.python_installer, is_program=True)
        if file:
            layout[f"{layer}/packages/{file.file}"] = Download(file)
        if not (file and file.file.endswith(".whl")):
            layout.update({f"{layer}/build-packages/{tool.file}": Download(tool) for tool in lock.vllm_build})
    return layout


def package_layout(layer: str, files: Sequence[LockedFile], lock: Lock) -> dict[str, Download]:
    return {
        f"{layer}/uv": Download(lock.python_installer, is_program=True),
        f"{layer}/installed.json": _installed({file.name: file.version for file in files}),
        **{f"{layer}/packages/{file.file}": Download(file) for file in files},
    }


def _installed(packages: Mapping[str, str]) -> Download:
    return Download(text=json.dumps({"format": 1, "packages": packages}, indent=1, sort_keys=True) + "\n")
