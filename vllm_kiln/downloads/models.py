"""Turn a model's name into a complete folder on this machine, at a known revision."""

import json
import os
import re
import shutil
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
    return _fetch(name, site, weights=True)


def fetch_small_files(name: str, site: Site, *, beside_cwd: bool = True) -> Model:
    """All of a model but its weights, which are neither fetched nor read. The folder has nothing else."""
    path = os.path.expanduser(name)
    if os.path.isdir(path) and (beside_cwd or os.path.isabs(path)):
        return _from_folder(Path(path).resolve(), site, weights=False)
    return _fetch(name, site, weights=False)


def weight_bytes(name: str, site: Site) -> int | None:
    """The size of a model's weights, with no download. None if it has none, or the hub does not say."""
    folder = Path(os.path.expanduser(name))
    if not folder.is_dir():
        hub, repository, revision = hub_name(name)
        known, _ = _recall(name, site.cache)
        if known is None:
            if site.settings.offline_archive:
                return None
            ask = model_hubs.sizes_on_modelscope if hub else model_hubs.sizes_on_hugging_face
            try:
                return model_files.weight_bytes(_for_hub(hub, site).call_in_child(ask, repository, revision))
            except model_hubs.HubUnreachableError:
                return None
        folder = known.folder
    files = [file for file in model_files.needed_in(folder) if (folder / file).exists()]
    return model_files.weight_bytes({file: (folder / file).stat().st_size for file in files})


def small_files_key(name: str) -> str:
    """The name under which a model's small files are remembered, apart from the whole model."""
    return f"{name} (small files)"


def _fetch(name: str, site: Site, *, weights: bool) -> Model:
    hub, repository, revision = hub_name(name)
    key = name if weights else small_files_key(name)
    known, damaged = _recall(key, site.cache)
    if known and (_COMMIT.fullmatch(revision) or site.settings.offline_archive):
        return known
    site.refuse_if_offline(f"the model {name}")
    with site.progress.step(f"Fetch {'' if weights else 'the small files of '}{hub}{repository}", "model"):
        try:
            model = _from_hub(hub, repository, revision, damaged, site, weights)
        except model_hubs.HubUnreachableError:
            cached = known
            if cached is None and hub != _MODELSCOPE:
                cached = _from_client_cache(repository, revision, damaged, site, weights)
            if cached is None:
                raise
            model = cached
            note = f"The hub cannot be reached; using the cached {model.name} at {model.revision[:19]}."
            site.progress.note(note)
        remember_model(key, model, site.cache)
    return model


def hub_name(name: str) -> tuple[str, ...]:
    """The hub's prefix, the repository and the revision. The first and the last may be empty."""
    if os.path.isfile(os.path.expanduser(name)):
        raise UsageError(f"The model {name} is a file.", "Give the folder that contains its config.json.")
    if parts := HUB_NAME.fullmatch(name):
        return parts.groups("")
    raise UsageError(
        f"The model {name!r} is neither an existing folder nor a hub's name.",
        "Give a folder, `org/name[@revision]` or `modelscope://org/name[@revision]`.",
    )


def _from_folder(folder: Path, site: Site, *, weights: bool = True) -> Model:
    try:
        if problems := model_files.problems_in(folder, weights=weights):
            raise UsageError(
                f"The folder {folder} is not a complete model: {'; '.join(problems)}.",
                f"Give the folder that contains a model's config.json{', weights' if weights else ''} and tokenizer.",
            )
        with site.progress.step(f"Read the model {folder.name}", "model"):
            used = folder if weights else _without_weights(folder, folder.name, site.cache)
            return Model(folder.name, model_files.content_revision(used, site.cache), used)
    except PermissionError as error:
        raise UsageError(f"{error.filename} cannot be used: {error.strerror}.") from None


def _without_weights(folder: Path, model: str, cache: Cache) -> Path:
    """A copy of the folder's small files, so that no weights beside them are ever hashed or sent to an engine."""
    files = {name: folder / name for name in model_files.small_files(model_files.needed_in(folder))}
    model_files.refuse_large(model, {name: file.stat().st_size for name, file in files.items()})
    hashes = {name: model_files.remembered_sha256(file, cache) for name, file in files.items()}
    digest = value_sha256(hashes)
    copy = cache.folder("small-files") / digest
    if copy.exists() and model_files.content_revision(copy, cache) != f"sha256:{digest}":
        shutil.rmtree(copy)
    if not copy.exists():
        with cache.filling(copy) as filled:
            for name, file in files.items():
                (filled / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, filled / name)
    return copy


def _for_hub(hub: str, site: Site) -> Site:
    if hub != _MODELSCOPE:
        return site
    # Unless told not to, the client asks Alibaba Cloud's metadata service for its region, on any machine.
    return replace(site, environment={"MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false", **site.environment})


def _from_hub(
    hub: str, repository: str, revision: str, damaged: Path | None, site: Site, weights: bool
) -> Model:
    if hub == _MODELSCOPE:
        folder = _for_hub(hub, site).call_in_child(model_hubs.from_modelscope, repository, revision, weights)
        commit = ""  # This hub does not say which commit a branch is at.
    else:
        folder, commit = site.call_in_child(
            model_hubs.from_hugging_face, repository, revision, damaged, weights
        )
    if problems := model_files.problems_in(folder, weights=weights):
        raise UnavailableError(
            f"The copy of {repository} in {folder} is incomplete: {'; '.join(problems)}.",
            "Delete the model from that cache, and run again.",
        )
    if not weights:
        folder = _without_weights(folder, repository, site.cache)
    if _COMMIT.fullmatch(revision):
        commit = revision
    return Model(
        hub + repository, commit or model_files.content_revision(folder, site.cache), folder.absolute()
    )


def _from_client_cache(
    repository: str, revision: str, damaged: Path | None, site: Site, weights: bool
) -> Model | None:
    folder = site.call_in_child(model_hubs.in_hugging_face_cache, repository, revision)
    if folder is None or folder == damaged or model_files.problems_in(folder, weights=weights):
        return None
    return Model(
        repository, folder.name, folder if weights else _without_weights(folder, repository, site.cache)
    )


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
