"""Lock the model that goes into an image, and find its files again."""

import os
from pathlib import Path

from vllm_kiln.downloads import model_files
from vllm_kiln.downloads.models import fetch_model, hub_name
from vllm_kiln.errors import BuildError
from vllm_kiln.locking.lock_file import LockedModel, ModelFile
from vllm_kiln.site.site import Site


def model_input(model: str, site: Site) -> str:
    """A hub's name as it was written. A folder is known by its name and contents, on any machine."""
    if not os.path.isabs(model):
        return model
    return f"{Path(model).name}@{model_files.content_revision(Path(model), site.cache)}"


def lock_model(name: str, site: Site) -> LockedModel:
    model = fetch_model(name, site, beside_cwd=False)
    return LockedModel(model=model.name, revision=model.revision, files=_files_in(model.folder, site))


def locked_name(name: str, locked: LockedModel) -> str:
    """The name that gives the locked revision, even if its branch has moved on."""
    is_hugging_face = not (os.path.isabs(name) or hub_name(name)[0])
    return f"{locked.model}@{locked.revision}" if is_hugging_face else name


def model_folder(name: str, locked: LockedModel, site: Site) -> Path:
    folder = fetch_model(locked_name(name, locked), site, beside_cwd=False).folder
    found = _files_in(folder, site)
    for file in locked.files:
        if file in found:
            continue
        raise BuildError(
            f"{file.name} of the model {locked.model} is missing from {folder}, or does not have its locked hash.",
            "Use another mirror. If you trust the change, run `lock --upgrade-package model`.",
        )
    return folder


def _files_in(folder: Path, site: Site) -> list[ModelFile]:
    paths = {name: folder / name for name in model_files.needed_in(folder)}
    return [
        ModelFile(name=name, size=path.stat().st_size, sha256=model_files.remembered_sha256(path, site.cache))
        for name, path in paths.items()
    ]
