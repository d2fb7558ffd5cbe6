"""Turn a model's name into a complete folder on this machine, at a known revision."""

import json
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_kiln._util.cache import Cache
from vllm_kiln._util.files import value_sha256, write_atomically
from vllm_kiln.downloads import model_files, model_hubs
from vllm_kiln.errors import UnavailableError, UsageError
from vllm_kiln.site.site import Site

_MODELSCOPE = "modelscope://"
HUB_NAME = re.compile(r"(modelscope://)?((?:\w[\w.-]*/)?\w[\w.-]*)(?:@(\w[\w./+-]*))?", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Model:
    """`name` goes into evidence, so for a folder it is only the last part of the path."""

    name: str
    revision: str
    folder: Path
    in_image: bool = False
    """The folder is the image's own, and not on this machine."""


def fetch_model(name: str, site: Site, *, beside_cwd: bool = True) -> Model:
    """Without `beside_cwd`, only an absolute path is a folder."""
    path = os.path.expanduser(name)
    if os.path.isdir(path) and (beside_cwd or os.path.isabs(path)):
        return _from_folder(Path(path).resolve(), site)
    hub, repository, revision = hub_name(name)
    known, damaged = _recall(name, site.cache)
    if known and (_COMMIT.fullmatch(revision) or site.settings.offline_archive):
        return known
    site.refuse_if_offline(f"the model {name}")
    with site.progress.step(f"Fetch {hub}{repository}", "model"):
        try:
            model = _from_hub(hub, repository, revision, damaged, site)
        except model_hubs.HubUnreachableError:
            cached = known
            if cached is None and hub != _MODELSCOPE:
                cached = _from_client_cache(repository, revision, damaged, site)
            if cached is None:
                raise
            model = cached
            note = f"The hub cannot be reached; using the cached {model.name} at {model.revision[:19]}."
            site.progress.note(note)
        remember_model(name, model, site.cache)
    return model


def hub_name(name: str) -> tuple[str, ...]:
    """The hub's prefix, the repository and the revision. The first and the last may be empty."""
    if os.path.isfile(os.path.expanduser(name)):
        raise UsageError(f"The model {name} is a file.", "Give the folder that holds its config.json.")
    if parts := HUB_NAME.fullmatch(name):
        return parts.groups("")
    raise UsageError(
        f"The model {name!r} is neither an existing folder nor a hub's name.",
        "Give a folder, `org/name[@revision]` or `modelscope://org/name[@revision]`.",
    )


def _from_folder(folder: Path, site: Site) -> Model:
    try:
        if problems := model_files.problems_in(folder):
            raise UsageError(
                f"The folder {folder} is not a complete model: {'; '.join(problems)}.",
                "Give the folder that holds a model's config.json, weights and tokenizer.",
            )
        with site.progress.step(f"Read the model {folder.name}", "model"):
            return Model(folder.name, model_files.content_revision(folder, site.cache), folder)
    except PermissionError as error:
        raise UsageError(f"{error.filename} cannot be used: {error.strerror}.") from None


def _from_hub(hub: str, repository: str, revision: str, damaged: Path | None, site: Site) -> Model:
    if hub == _MODELSCOPE:
        # Unless told not to, the client asks Alibaba Cloud's metadata service for its region, on any machine.
        site = replace(site, environment={"MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false", **site.environment})
        folder, found = site.call_in_child(model_hubs.from_modelscope, repository, revision)
    else:
        folder, found = site.call_in_child(model_hubs.from_hugging_face, repository, revision, damaged)
    if problems := model_files.problems_in(folder):
        raise UnavailableError(
            f"The copy of {repository} in {folder} is incomplete: {'; '.join(problems)}.",
            "Delete the model from that cache, and run again.",
        )
    return Model(hub + repository, revision if _COMMIT.fullmatch(revision) else found, folder.absolute())


def _from_client_cache(repository: str, revision: str, damaged: Path | None, site: Site) -> Model | None:
    folder = site.call_in_child(model_hubs.in_hugging_face_cache, repository, revision)
    if folder is None or folder == damaged or model_files.problems_in(folder):
        return None
    return Model(repository, folder.name, folder)


def _record_path(name: str, cache: Cache) -> Path:
    return cache.folder("models") / f"{value_sha256(name)}.json"


def remember_model(name: str, model: Model, cache: Cache) -> None:
    contents = model_files.content_revision(model.folder, cache)
    record = {"format": 1, **vars(model), "folder": str(model.folder), "contents": contents}
    write_atomically(_record_path(name, cache), json.dumps(record))


def _recall(name: str, cache: Cache) -> tuple[Model | None, Path | None]:
    """The copy that an earlier run fetched, if it is still as it was; otherwise its folder, if it is damaged."""
    try:
        record = json.loads(_record_path(name, cache).read_bytes())
        model = Model(record["name"], record["revision"], Path(record["folder"]))
        is_intact = record["contents"] == model_files.content_revision(model.folder, cache)
    except (OSError, ValueError, KeyError, TypeError):
        return None, None
    if is_intact:
        return model, None
    return None, model.folder
