"""What vLLM's engine arguments must be on an MLU. Each function wraps one of vLLM's, and is safe to stack."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Callable, Iterable
from typing import Any

from . import _mlu_card as card

UNSET = -1
PAGED_BLOCK_SIZE = 16
UNPAGED_BLOCK_SIZE = 2048
GRAPH_SETTINGS = {
    "enable_context_mlugraph": False,
    "context_batch_size_to_capture": None,
    "context_seq_len_to_capture": None,
}

# The attribute in which an EngineArgs keeps the settled arguments while its config is being built.
_SETTLED = "_kiln_mlu_settled"
_logger = logging.getLogger("vllm.kiln.mlu")


class _Choices(list[str]):
    """Stays free of repeats when the vendor's wrapper adds `int8` after ours."""

    def __iadd__(self, more: Iterable[str]) -> _Choices:  # type: ignore[override,misc]
        self.extend(choice for choice in more if choice not in self)
        return self


def add_cli_args(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    parser = original(*args, **kwargs)
    block_size = parser._option_string_actions["--block-size"]
    cache_type = parser._option_string_actions["--kv-cache-dtype"]
    block_size.choices = None
    block_size.default = UNSET
    block_size.type = _parse_block_size
    block_size.help = (
        f"Tokens in a KV cache block. Paged mode takes only {PAGED_BLOCK_SIZE}. Unpaged mode (MLU3xx, or "
        f"USE_PAGED=0) defaults to {UNPAGED_BLOCK_SIZE}, and a request must fit in one block. {UNSET} means unset."
    )
    if cache_type.choices is not None:
        cache_type.choices = _Choices(dict.fromkeys([*cache_type.choices, "int8"]))
    return parser


def create_engine_config(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if hasattr(self, _SETTLED):
        return original(self, *args, **kwargs)
    paged = card.is_paged()
    if not paged and self.enable_chunked_prefill:
        raise _chunked_prefill_error("Chunked prefill was asked for")
    settled = {
        "block_size": _block_size(self.block_size, paged),
        "enforce_eager": _enforce_eager(self),
        "disable_custom_all_reduce": True,
    }
    card.tell_vendor(paged, settled["block_size"])
    vars(self).update(settled)
    vars(self)[_SETTLED] = settled
    try:
        config = original(self, *args, **kwargs)
    finally:
        delattr(self, _SETTLED)
    if not paged and config.scheduler_config.chunked_prefill_enabled:
        raise _chunked_prefill_error("vLLM turned chunked prefill on for this long context")
    # The vendor's wrapper may have picked another size on its way out.
    config.cache_config.block_size = settled["block_size"]
    card.tell_vendor(paged, settled["block_size"])
    return config


def create_model_config(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    # vLLM builds this part first, so this is the place to undo what the vendor's wrapper changed on its way in.
    vars(self).update(getattr(self, _SETTLED, {}))
    config = original(self, *args, **kwargs)
    if not card.is_paged():
        _fit_in_block(config, _block_size(self.block_size, paged=False), asked=self.max_model_len is not None)
    graph = {name: getattr(self, name, default) for name, default in GRAPH_SETTINGS.items()}
    if hasattr(config, "set_context_mlugraph_info"):
        config.set_context_mlugraph_info(*graph.values())
    else:
        vars(config).update(graph)
    return config


def _parse_block_size(text: str) -> int:
    try:
        return _checked_block_size(int(text))
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is no block size: give 1 or more, or {UNSET} for unset"
        ) from None


def _checked_block_size(size: object) -> int:
    if size is None:
        return UNSET
    if not isinstance(size, int) or (size < 1 and size != UNSET):
        raise ValueError(f"{size!r} is no block size: give 1 or more, or {UNSET} for unset.")
    return size


def _block_size(asked: object, paged: bool) -> int:
    size = _checked_block_size(asked)
    if size == UNSET:
        return PAGED_BLOCK_SIZE if paged else UNPAGED_BLOCK_SIZE
    if paged and size != PAGED_BLOCK_SIZE:
        raise ValueError(
            f"Paged mode on an MLU takes only block size {PAGED_BLOCK_SIZE}, not {size}. "
            "Drop --block-size, or set USE_PAGED=0."
        )
    return size


def _enforce_eager(arguments: Any) -> Any:
    if arguments.enforce_eager or arguments.tensor_parallel_size <= 1 or not card.is_3xx():
        return arguments.enforce_eager
    _logger.warning(
        "%s cannot capture graphs with tensor parallelism, so eager mode is on.", card.card_name()
    )
    return True


def _fit_in_block(config: Any, block_size: int, asked: bool) -> None:
    if config.max_model_len <= block_size:
        return
    if asked:
        raise ValueError(
            f"max_model_len {config.max_model_len} is larger than the block size {block_size}, and in unpaged mode "
            "a request must fit in one block. Lower --max-model-len, or raise --block-size."
        )
    _logger.warning(
        "max_model_len is capped from %d to the block size %d in unpaged mode. Raise --block-size for more.",
        config.max_model_len,
        block_size,
    )
    config.max_model_len = block_size
    config.max_seq_len_to_capture = min(config.max_seq_len_to_capture, block_size)


def _chunked_prefill_error(cause: str) -> ValueError:
    return ValueError(
        f"{cause}, but unpaged mode on an MLU does not support it. "
        "Pass --enable-chunked-prefill=False, or set USE_PAGED=1."
    )
