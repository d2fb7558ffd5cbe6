"""Which of a lock's files each step is given, and under which names."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln._util.files import value_sha256
from vllm_kiln.downloads.store import LockedFile
from vllm_kiln.locking.lock_file import Lock, step_layer

PACKAGES = "packages"


@dataclass(frozen=True)
class Download:
    """A locked file, the program inside one, or a text made from the lock."""

    locked: LockedFile | None = None
    is_program: bool = False
    text: str = ""
    as_source: tuple[str, ...] | None = None
    """The wheel is sent as a source archive of its Python code, with these requirements."""

    @property
    def identity(self) -> str:
        if self.locked and self.as_source is not None:
            return value_sha256([self.locked.sha256, self.as_source])
        return self.locked.sha256 if self.locked else value_sha256(self.text)


Downloads = dict[str, Download]


def download_layout(lock: Lock) -> dict[str, Downloads]:
    """By each step's `downloads_from`."""
    layout: dict[str, Downloads] = {}
    for number, layer in enumerate(lock.system.layers if lock.system else (), 1):
        packages = {f"packages/{Path(file.file).name}": Download(file) for file in layer.packages}
        # The listing keeps the folder from being empty, which a build context cannot hold.
        layout[system_folder(number)] = {"installed.json": _listing(layer.packages), **packages}
    if lock.conda_installer:
        layout["base"] = _conda_layout(lock)
    layout[PACKAGES] = package_layout([], lock)
    for name, files in zip(("dependencies", *package_step_names(lock)), lock.python_layers, strict=True):
        layout[name] = package_layout(files, lock)
    layout["vllm"] = _vllm_layout(lock)
    for step, file in lock.step_files():
        is_wheel = file is not None and file.file.endswith(".whl")
        tools = {} if is_wheel else _build_tools(lock)
        layout[step_layer(step.number)] = {**package_layout([file] if file else [], lock), **tools}
    return layout


def system_folder(number: int) -> str:
    return f"system-{number}"


def package_step_names(lock: Lock) -> list[str]:
    """One for each device in the chain that adds packages."""
    numbers = range(1, len(lock.python_layers))
    return [f"{PACKAGES}-{number}" if number > 1 else PACKAGES for number in numbers]


def package_layout(files: Sequence[LockedFile], lock: Lock) -> Downloads:
    layout = {
        "uv": Download(lock.python_installer, is_program=True),
        "installed.json": _listing(files),
        **{f"packages/{file.file}": Download(file) for file in files},
    }
    for project in lock.direct:
        if project.file in files:
            layout.update(
                {f"tools/{project.file.file}/{tool.file}": Download(tool) for tool in project.build}
            )
    return layout


def _conda_layout(lock: Lock) -> Downloads:
    in_order = "".join(f"file:///kiln-downloads/{file.file}\n" for file in lock.conda)
    return {
        "micromamba": Download(lock.conda_installer, is_program=True),
        "explicit.txt": Download(text=f"@EXPLICIT\n{in_order}"),
        "installed.json": _versions(lock.base.packages),
        **{file.file: Download(file) for file in lock.conda},
    }


def _vllm_layout(lock: Lock) -> Downloads:
    layout = {**package_layout([lock.vllm] if lock.vllm else [], lock), **_build_tools(lock)}
    if lock.vllm and lock.vllm_as_source is not None:
        del layout[f"packages/{lock.vllm.file}"]
        archive = Download(lock.vllm, as_source=tuple(lock.vllm_as_source))
        version = lock.vllm.version.partition("+")[0]  # The build gives it the device's own label.
        layout[f"packages/vllm-{version}.tar.gz"] = archive
    return layout


def _build_tools(lock: Lock) -> Downloads:
    return {f"build-packages/{file.file}": Download(file) for file in lock.vllm_build}


def _listing(files: Sequence[LockedFile]) -> Download:
    return _versions({file.name: file.version for file in files})


def _versions(packages: Mapping[str, str]) -> Download:
    return Download(text=json.dumps({"format": 1, "packages": packages}, indent=1, sort_keys=True) + "\n")
