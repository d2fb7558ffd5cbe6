"""The user's own files that a device is made from."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from vllm_kiln._util import paths
from vllm_kiln._util.source_trees import list_tree
from vllm_kiln.devices.catalog import Device
from vllm_kiln.devices.requirements import Direct
from vllm_kiln.downloads import model_files

SOURCE = "source"
# Beside a device file, these are what a template, a requirements file or `smoke.checks` may include.
_INCLUDED = re.compile(r"(?!kiln\.toml)[^.].*\.(toml|txt|in|j2|jinja2?|lock|base\.json)")


def source_members(device: Device) -> tuple[dict[str, Path], list[str]]:
    """The files by their names in the archive, and the folders for --images. They lie as they do here."""
    folders = [file.parent for file in device.users_files]
    found = [path for folder in folders for path in _files_in(folder) if _INCLUDED.fullmatch(path.name)]
    found += [file for path in _named_by(device) for file in (_files_in(path) if path.is_dir() else [path])]
    if device.spec.git_ignored == "copy":
        copied = [Path(source) for source in device.spec.files.values() if os.path.isdir(source)]
        found += [folder / name for folder in copied for name in list_tree(folder, with_ignored=True).files]
    if os.path.isabs(model := device.spec.serve.model):
        found += [Path(model, name) for name in model_files.needed_in(Path(model))]
    secrets = {entry.partition(",src=")[2] for entry in device.spec.base.secrets}
    found = [it for it in (*device.users_files, *found) if str(it) not in secrets]
    if not found:
        return {}, []
    top = Path(os.path.commonpath([*(it.parent for it in found), *(it.parent.parent for it in folders)]))
    names = dict.fromkeys(str(SOURCE / it.parent.relative_to(top)) for it in reversed(folders))
    return {str(SOURCE / it.relative_to(top)): it for it in sorted(found)}, list(names)


def _named_by(device: Device) -> Iterator[Path]:
    spec, tree = device.spec, device.spec.vllm.tree
    places = [it.place for it in map(Direct.of, spec.python.packages) if it]
    places += [place for step in spec.steps for place in (step.package, step.source, step.script)]
    places += [spec.template, spec.base.dockerfile, tree.path if tree and not device.source_pin else ""]
    places += [
        *spec.vllm.patches,
        *spec.kernels.patches,
        *spec.python.requirements,
        *spec.serve.start_scripts,
    ]
    for path in map(Path, (*places, *spec.files.values())):
        if path.is_absolute() and not path.is_relative_to(paths.BUILT_IN_DEVICES):
            yield path
    # Its image goes into the archive, but the folder must exist for the device file to be valid.
    if spec.base.context and (ignore := next(iter(_files_in(Path(spec.base.context))), None)):
        yield ignore


def _files_in(folder: Path) -> list[Path]:
    return [folder / name for name in list_tree(folder).files]
