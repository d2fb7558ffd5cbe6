"""Which of a model's files serving needs, and whether a folder has them whole."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from vllm_kiln._util.cache import Cache
from vllm_kiln._util.files import file_sha256, value_sha256, write_atomically
from vllm_kiln._util.plugin import model_check
from vllm_kiln.errors import UsageError

# The largest tokenizers have about 35 MB, and some models have theirs in two formats.
SMALL_FILES_LIMIT = 200_000_000
# In order of preference: only the first format that is present is used.
_WEIGHT_FORMATS = (
    r"model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json",
    r".*\.safetensors(\.index\.json)?",
    r"pytorch_model(-\d+-of-\d+)?\.bin|pytorch_model\.bin\.index\.json",
)
_INDEX = ".index.json"
_SUPPORT = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")
# An embedding model keeps its pooling and projection in folders such as 1_Pooling.
_EMBEDDING_MODULE = re.compile(r"\d+_\w+/(config\.json|model\.safetensors)")
_OTHER_TOKENIZERS = (".model", ".tiktoken")


def needed(names: Iterable[str]) -> list[str]:
    names = sorted(names)
    top = [name for name in names if "/" not in name and not name.startswith(".")]
    support = [name for name in top if name.endswith(_SUPPORT) and not name.endswith(_INDEX)]
    support += filter(_EMBEDDING_MODULE.fullmatch, names)
    for pattern in _WEIGHT_FORMATS:
        weights = [name for name in top if re.fullmatch(pattern, name)]
        if any(map(_is_weights, weights)):
            return support + weights
    return support


def needed_in(folder: Path) -> list[str]:
    paths = (*folder.iterdir(), *folder.glob("[0-9]*_*/*"))
    return needed(path.relative_to(folder).as_posix() for path in paths if not path.is_dir())


def small_files(names: Iterable[str]) -> list[str]:
    """All that serving needs but the weights."""
    return [name for name in needed(names) if not _is_weights(name) and not name.endswith(_INDEX)]


def refuse_large(model: str, sizes: Mapping[str, int]) -> None:
    """`sizes` are those of the model's small files."""
    if sum(sizes.values()) > SMALL_FILES_LIMIT:
        largest = max(sizes, key=sizes.__getitem__)
        raise UsageError(
            f"Without its weights, the model {model} still has {sum(sizes.values()) / 1e6:.0f} MB of files, "
            f"and the limit is {SMALL_FILES_LIMIT / 1e6:.0f} MB. The largest is {largest}.",
            "Give a folder that has only its config.json, tokenizer, chat template and code.",
        )


def absent_parts(names: list[str], *, weights: bool = True) -> Iterator[str]:
    if "config.json" not in names:
        yield "it has no config.json"
    if weights and not any(map(_is_weights, names)):
        yield "it has no weights (*.safetensors or pytorch_model.bin)"
    if not any(name in model_check.TOKENIZERS or name.endswith(_OTHER_TOKENIZERS) for name in names):
        yield "it has no tokenizer"


def weight_bytes(sizes: Mapping[str, int | None]) -> int | None:
    """Of the weights that serving would read, among files of these sizes. None if that is not known."""
    weights = [sizes[name] for name in needed(sizes) if _is_weights(name)]
    return sum(filter(None, weights)) if weights and None not in weights else None


def problems_in(folder: Path, *, weights: bool = True) -> list[str]:
    names = needed_in(folder) if weights else small_files(needed_in(folder))
    problems = list(absent_parts(names, weights=weights))
    for name in names:
        damage = _damage(folder / name)
        if damage:
            problems.append(damage)
    return problems


def content_revision(folder: Path, cache: Cache) -> str:
    """A digest of the files that serving reads."""
    return "sha256:" + value_sha256(
        {name: remembered_sha256(folder / name, cache) for name in needed_in(folder)}
    )


def remembered_sha256(path: Path, cache: Cache) -> str:
    """Weights are large, so they are read again only once something has written to them."""
    status = path.stat()
    state = [str(path), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    memo = cache.folder("models", "digests-2") / value_sha256(state)
    if not memo.exists():
        write_atomically(memo, file_sha256(path))
    return memo.read_text(encoding="utf-8")


def _is_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".bin"))


def _damage(path: Path) -> str:
    if fault := model_check.file_fault(path):
        return " ".join(fault).rstrip(".")
    try:
        if path.name in ("config.json", "tokenizer_config.json"):
            json.loads(path.read_bytes()).keys()  # This raises unless the file has a JSON object.
        if path.name.endswith(_INDEX):
            shards = set(json.loads(path.read_bytes())["weight_map"].values())
            missing = sorted(shard for shard in shards if not (path.parent / shard).exists())
            if missing:
                return f"{path.name} names {missing[0]}, which is missing"
    except (ValueError, KeyError, TypeError, AttributeError):
        return f"{path.name} is damaged"
    return ""
