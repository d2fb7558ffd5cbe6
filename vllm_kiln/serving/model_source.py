"""How a serving container gets its model: from a hub, or from mounted files."""

import os
import stat
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from vllm_kiln._util.plugin import model_check, serve_flags
from vllm_kiln.devices.schema import Serve
from vllm_kiln.downloads.models import fetch_model, hub_name
from vllm_kiln.errors import UnavailableError, UsageError
from vllm_kiln.proving.setup import MODEL
from vllm_kiln.site.site import Site


@dataclass(frozen=True)
class ModelSource:
    name: str
    hub: Literal["", "huggingface", "modelscope"] = ""
    revision: str = ""
    mounts: Mapping[str, Path] = field(default_factory=dict)
    caution: str = ""
    is_own: bool = False
    """Whether the image contains the model."""

    @property
    def arguments(self) -> list[str]:
        if self.is_own:
            return []
        return [self.name] if self.hub else [MODEL]


def model_source(text: str, serve: Serve, arguments: Sequence[str], *, elsewhere: bool) -> ModelSource:
    """`arguments` are all that vLLM is told.

    With `elsewhere`, the container may run on another machine, so the folder may be absent or incomplete here.
    """
    command = serve_flags.split(arguments)
    text = text or command.value("model") or ""
    if serve.model and text in ("", serve.model):
        return ModelSource(os.path.basename(serve.model).partition("@")[0], is_own=True)
    if not text:
        raise UsageError(
            "--model is needed, as the image contains no model.",
            "Name one, or set serve.model in the device.",
        )
    path = Path(os.path.expanduser(text))
    fault = model_check.model_fault(os.path.expanduser(text), command, portable=serve.portable)
    if os.path.isdir(path):
        folder = path.resolve()
        may_be_whole_there = elsewhere and any((folder / name).exists() for name in model_check.CONFIGS)
        if fault and not may_be_whole_there:
            raise UsageError(*fault)
        return ModelSource(folder.name, mounts=_mounts(folder, serve.user), caution=" ".join(fault or ()))
    if elsewhere and path.is_absolute() and not os.path.exists(path):
        return ModelSource(path.name, mounts={MODEL: path})
    if fault and (os.path.lexists(path) or not text.startswith(("/", ".", "~"))):
        raise UsageError(*fault)
    prefix, repository, revision = hub_name(text)
    return ModelSource(repository, "modelscope" if prefix else "huggingface", revision)


def download_if_needed(source: ModelSource, user: str, site: Site) -> ModelSource:
    """Few images contain ModelScope's client, so the tool fetches such a model itself."""
    if source.hub != "modelscope":
        return source
    model = fetch_model(f"modelscope://{source.name}@{source.revision}".removesuffix("@"), site)
    return ModelSource(source.name, mounts=_mounts(model.folder.resolve(), user))


def _mounts(folder: Path, user: str) -> dict[str, Path]:
    """Mount the folder, or each file where links lead out of it (a hub's cache) or the folder is private."""
    uid = int(user.partition(":")[0])
    entries = [entry for entry in sorted(folder.rglob("*")) if not _is_hidden(entry.relative_to(folder))]
    files = [entry for entry in entries if entry.is_file()]
    for file in files:
        require_readable(file, user)
    folders = [entry for entry in [folder, *entries] if entry.is_dir()]
    is_open = all(_allows(path, uid, stat.S_IROTH | stat.S_IXOTH) for path in folders)
    if is_open and not any(file.is_symlink() for file in files):
        return {MODEL: folder}
    return {f"{MODEL}/{file.relative_to(folder)}": file.resolve() for file in files}


def _is_hidden(path: Path) -> bool:
    return any(part.startswith(".") for part in path.parts)


def require_readable(file: Path, user: str) -> None:
    uid = int(user.partition(":")[0])
    if not _allows(file, uid, stat.S_IROTH):
        raise UnavailableError(
            f"The image runs as user {uid}, who may not read {file.resolve()}.",
            "Make the files readable (`chmod a+r`); their folder can stay private.",
        )


def _allows(path: Path, uid: int, bits: int) -> bool:
    status = path.stat()
    return uid in (0, status.st_uid) or status.st_mode & bits == bits
