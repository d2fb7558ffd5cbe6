"""Turn a model's name into a complete folder on this machine, at a known revision."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from vllm_kiln.downloads import model_files, model_hubs
from vllm_kiln.errors import UnavailableError, UsageError
from vllm_kiln.files import value_sha256, write_atomically
from vllm_kiln.paths import cache_folder
from vllm_kiln.progress import Progress

_MODELSCOPE = "modelscope://"
HUB_NAME = re.compile(r"(modelscope://)?((?:\w[\w.-]*/)?\w[\w.-]*)(?:@(\w[\w./+-]*))?", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Model:
    """`name` goes into evidence, so for a folder it is only the last part of the path."""

    name: str
    revision: str
    folder: Path


def fetch_model(name: str, progress: Progress) -> Model:
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return _from_folder(Path(path).resolve(), progress)
    if os.path.isfile(path):
        raise UsageError(f"The model {name} is a file.", "Give the folder that holds its config.json.")
    parts = HUB_NAME.fullmatch(name)
    if not parts:
        raise UsageError(
            f"The model {name!r} is neither an existing folder nor a hub's name.",
            "Give a folder, `org/name[@revision]` or `modelscope://org/name[@revision]`.",
        )
    hub, repository, revision = parts.groups("")
    known, damaged = _recall(name)
    if known and _COMMIT.fullmatch(revision):
        return known
    with progress.step(f"Fetch {hub}{repository}", "model"):
        model = _from_hub(hub, repository, revision, known, damaged, progress)
        _remember(name, model)
    return model


def _from_folder(folder: Path, progress: Progress) -> Model:
    try:
        if problems := model_files.problems_in(folder):
            raise UsageError(
                f"The folder {folder} is not a complete model: {'; '.join(problems)}.",
                "Give the folder that holds a model's config.json, weights and tokenizer.",
            )
        with progress.step(f"Read the model {folder.name}", "model"):
            return Model(folder.name, model_files.content_revision(folder), folder)
    except PermissionError as error:
        raise UsageError(f"{error.filename} cannot be used: {error.strerror}.") from None


def _from_hub(
    hub: str, repository: str, revision: str, known: Model | None, damaged: Path | None, progress: Progress
) -> Model:
    try:
        if hub == _MODELSCOPE:
            folder, found = model_hubs.from_modelscope(repository, revision, progress)
        else:
            folder, found = model_hubs.from_hugging_face(repository, revision, progress, damaged)
    except model_hubs.HubUnreachableError:
        if not known and not hub and (cached := model_hubs.in_hugging_face_cache(repository, revision)):
            is_usable = cached[0] != damaged and not model_files.problems_in(cached[0])
            known = Model(repository, cached[1], cached[0]) if is_usable else None
        if not known:
            raise
        progress.note(f"The hub cannot be reached; using the cached {known.name} at {known.revision[:19]}.")
        return known
    if problems := model_files.problems_in(folder):
        raise UnavailableError(
            f"The copy of {repository} in {folder} is incomplete: {'; '.join(problems)}.",
            "Delete the model from that cache, and run again.",
        )
    return Model(hub + repository, revision if _COMMIT.fullmatch(revision) else found, folder.absolute())


def _record(name: str) -> Path:
    return cache_folder("models") / f"{value_sha256(name)}.json"


def _remember(name: str, model: Model) -> None:
    contents = model_files.content_revision(model.folder)
    record = {"format": 1, **vars(model), "folder": str(model.folder), "contents": contents}
    write_atomically(_record(name), json.dumps(record))


def _recall(name: str) -> tuple[Model | None, Path | None]:
    """The copy that an earlier run fetched, if it is still as it was; otherwise its folder, if it is damaged."""
    try:
        record = json.loads(_record(name).read_bytes())
        model = Model(record["name"], record["revision"], Path(record["folder"]))
        is_intact = record["contents"] == model_files.content_revision(model.folder)
    except (OSError, ValueError, KeyError, TypeError):
        return None, None
    return (model, None) if is_intact else (None, model.folder)
