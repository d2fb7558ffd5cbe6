"""Why vLLM could not load a model from this path, as far as its files show. The tool on the host uses it too.

A folder may contain files that vLLM never opens, so a fault counts only if it leaves vLLM nothing else to load.
"""

from __future__ import annotations

import json
import os
import re
import stat
from contextlib import suppress
from fnmatch import filter as matching
from pathlib import Path
from typing import NamedTuple

from .serve_flags import Command

CONFIGS = ("config.json", "params.json", "model_index.json")
TOKENIZERS = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "vocab.txt")
_LFS_POINTER = b"version https://git-lfs"
_LARGEST_HEADER = 100_000_000
# A file, or a repository or folder with the quantisation to choose, as in ORG/NAME:Q4_K_M.
_GGUF_NAME = re.compile(r"\.gguf$|:(\w+-)?(I?Q|TQ|B?F|MXFP)\d\w*$", re.IGNORECASE)
_ABSENT = "Mount the model there, as in `-v /PATH/ON/HOST:{path}:ro`, and check the path on the host."


class Fault(NamedTuple):
    problem: str
    remedy: str


def model_fault(model: str, command: Command, *, portable: bool) -> Fault | None:
    """`model` is a path or a hub's name. Only a path is looked at."""
    path = Path(model)
    if portable and is_gguf(model):
        return Fault(
            f"{model} is a GGUF model, which the portable CPU kernels cannot load.",
            "Use the model's unquantised safetensors weights, or an accelerator's device, such as cuda, "
            "whose vLLM reads GGUF.",
        )
    is_path = model.startswith(("/", "./", "../", "~/")) or os.path.lexists(model)
    # With these flags, or a quantisation after a colon, the path alone does not say what vLLM opens.
    is_usual = command.value("config-format") in (None, "auto", "hf", "mistral")
    if not is_path or not is_usual or command.has("hf-config-path") or ":" in path.name:
        return None
    try:
        if stat.S_ISDIR(path.stat().st_mode):
            return _folder_fault(path, command)
    except OSError as error:
        return _unreachable(path, error)
    if fault := file_fault(path):
        return fault
    if is_gguf(model):
        return None
    return Fault(
        f"{path} is a file, but a model is a folder.", "Give the folder that contains its config.json."
    )


def file_fault(path: Path) -> Fault | None:
    try:
        with path.open("rb") as stream:
            start = stream.read(len(_LFS_POINTER))
        if start == _LFS_POINTER:
            return Fault(
                f"{path} is a Git LFS pointer, and not the file itself.",
                "Install git-lfs and run `git lfs pull` in the model's clone, or use `hf download`.",
            )
        if path.suffix == ".safetensors" and not _is_whole_safetensors(path):
            return Fault(f"{path} is cut short or damaged.", "Download or copy it again.")
    except OSError as error:
        return _unreachable(path, error)
    return None


def _folder_fault(folder: Path, command: Command) -> Fault | None:
    names = sorted(os.listdir(folder))
    configs = [[name] for name in CONFIGS if name in names]
    if not configs:
        return None if matching(names, "*.gguf") else _not_a_model(folder, names)
    # Each need is a list of choices, and each choice a list of files. One sound choice meets the need.
    needs = [configs]
    if command.value("load-format") in (None, "auto", "safetensors") and not command.loads_elsewhere:
        needs.append(_weights(folder, names))
    if not command.has("tokenizer") and not command.is_on("skip-tokenizer-init"):
        needs.append([[name] for name in TOKENIZERS if name in names])
    for choices in needs:
        faults = [_first_fault(folder, files) for files in choices]
        if faults and all(faults):
            return faults[0]
    return None


def _first_fault(folder: Path, names: list[str]) -> Fault | None:
    for name in names:
        if fault := file_fault(folder / name):
            return fault
    return None


def _weights(folder: Path, names: list[str]) -> list[list[str]]:
    """The sets of files of which vLLM loads one."""
    mistral = matching(names, "consolidated*.safetensors")
    shards = [name for name in matching(names, "[!.]*.safetensors") if name not in mistral]
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        index = json.loads((folder / "model.safetensors.index.json").read_bytes())
        indexed = set(index["weight_map"].values())
        shards = [name for name in shards if name in indexed]
    return [files for files in (shards, mistral) if files] or [matching(names, "pytorch_model*.bin")]


def _not_a_model(folder: Path, names: list[str]) -> Fault:
    if not names:
        return Fault(f"The folder {folder} is empty.", _ABSENT.format(path=folder))
    inner = next(folder.glob("*/config.json"), None) or next(folder.glob("snapshots/*/config.json"), None)
    example = f", such as {inner.parent}" if inner else ""
    return Fault(f"The folder {folder} has no config.json.", f"Give the folder of one model{example}.")


def _unreachable(path: Path, error: OSError) -> Fault:
    if isinstance(error, PermissionError):
        return Fault(
            f"User {os.getuid()} may not read {path}: permission denied.",
            "Open the model to all users (`chmod -R a+rX`) and mount it outside /root, or run the container "
            "as its owner (--user UID).",
        )
    if os.path.islink(path):
        return Fault(
            f"{path} is a symbolic link to {os.readlink(path)}, which is not there.",
            "A snapshot in a Hugging Face cache links to files outside it. Mount the whole models--ORG--NAME "
            "folder and give its snapshots/REVISION, or copy the snapshot with `cp -rL`.",
        )
    if isinstance(error, FileNotFoundError):
        return Fault(f"{path} does not exist.", _ABSENT.format(path=path))
    return Fault(f"{path} cannot be read: {error.strerror}.", "Check that path, and the disk that it is on.")


def is_gguf(model: str) -> bool:
    with suppress(OSError):
        if os.path.isdir(model):
            names = os.listdir(model)
            has_others = any(name.endswith((".safetensors", ".bin", ".pt")) for name in names)
            return bool(matching(names, "*.gguf")) and not has_others
        with open(model, "rb") as stream:
            if stream.read(4) == b"GGUF":
                return True
    return _GGUF_NAME.search(model) is not None


def _is_whole_safetensors(path: Path) -> bool:
    """The header says where each tensor ends. Searching it is several times as fast as parsing it."""
    size = path.stat().st_size
    with path.open("rb") as stream:
        header_size = int.from_bytes(stream.read(8), "little")
        if not 0 < header_size <= min(size - 8, _LARGEST_HEADER):
            return False
        ends = re.findall(rb'"data_offsets":\s*\[\s*\d+,\s*(\d{1,20})', stream.read(header_size))
    return 8 + header_size + max(map(int, ends), default=0) <= size
