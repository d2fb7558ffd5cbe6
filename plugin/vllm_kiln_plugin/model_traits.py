"""What decides how a model can be tested. A damaged file is passed over here: the server reports it."""

from __future__ import annotations

import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

_POOLING = re.compile(r"(Bert|Roberta|MPNet)\w*Model$|Classification$|MaskedLM$|RewardModel$")
_LARGEST_HEADER = 100_000_000


class Traits(TypedDict):
    has_chat_template: bool
    is_quantised: bool
    continues_text: bool
    parameters: int


def traits_of(folder: Path) -> Traits:
    config = _table(folder / "config.json")
    tokenizer = _table(folder / "tokenizer_config.json")
    architectures = config.get("architectures") or ()
    pools = (folder / "modules.json").exists() or any(_POOLING.search(name) for name in architectures)
    return {
        "has_chat_template": any(folder.glob("chat_template.j*")) or bool(tokenizer.get("chat_template")),
        "is_quantised": bool(config.get("quantization_config")),
        "continues_text": not (pools or config.get("is_encoder_decoder")),
        "parameters": _count_parameters(folder),
    }


def _count_parameters(folder: Path) -> int:
    files = list(folder.glob("*.safetensors"))
    # Mistral's models contain their weights twice.
    without_repeats = [file for file in files if not file.name.startswith("consolidated")]
    if count := sum(_parameters(file) for file in without_repeats or files):
        return count
    # PyTorch's own format has no header to read, so each parameter is taken to be two bytes.
    return sum(file.stat().st_size // 2 for file in folder.glob("pytorch_model*.bin"))


def _table(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def _parameters(path: Path) -> int:
    with suppress(OSError, ValueError, TypeError, AttributeError), path.open("rb") as stream:
        header_size = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(min(header_size, _LARGEST_HEADER)))
        return sum(math.prod(tensor["shape"]) for tensor in header.values() if "shape" in tensor)
    return 0
