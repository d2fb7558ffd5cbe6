"""vLLM 0.18 and 0.23: the operators of 0.32, with fewer arguments and a window given as two reaches."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from ...import_hooks import when_imported
from .. import cache
from ..registry import register
from . import shared, v0_32


def install() -> None:
    v0_32.adapt_modules()
    register("_C", _OPERATORS)
    when_imported("vllm.v1.worker.cpu_worker", _adapt_worker)


def _adapt_worker(module: Any) -> None:
    # The worker reads `sys.platform` only to demand tcmalloc and libiomp, which the native kernels link to.
    module.sys = SimpleNamespace(platform="portable")
    # Automatic binding needs lscpu and a NUMA node for each worker, and piles containers on the same cores.
    module.CPUWorker._get_autobind_cpu_ids = lambda worker, selector: "nobind"


def _reshape_and_cache(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    *layout_and_quantisation: object,
) -> None:
    v0_32.require_plain_cache(key_cache, key)
    cache.write(key_cache, value_cache, key, value, slot_mapping)


def _attention(*arguments: Any) -> None:
    leading, (left, _right), trailing = arguments[:9], arguments[9:11], arguments[11:15]
    # The right reach is 0 in causal attention, and otherwise the same as the left.
    window = left + 1 if left >= 0 else -1
    _ATTENTION_0_32(*leading, window, *trailing, None, 1.0, 1.0, "auto")


_ATTENTION_0_32: Callable[..., None] = v0_32.attention
# 0.23 passes these, and 0.18 does not.
_QUANTISATION = 'float k_scale=1.0, float v_scale=1.0, str kv_cache_dtype="auto"'

_OPERATORS: dict[str, Callable[..., object]] = {
    **v0_32.COMMON_OPERATORS,
    **shared.THREAD_OPERATORS,
    **shared.GELU_OPERATORS,
    **shared.GATED_GELU_OPERATORS,
    "get_scheduler_metadata(int num_reqs, int num_heads, int num_kv_heads, int head_dim, Tensor seq_lens,"
    " ScalarType dtype, Tensor query_start_loc, bool causal, int window, str isa,"
    " bool enable_kv_split) -> Tensor": lambda *step: torch.empty(0),
    "cpu_attn_reshape_and_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache,"
    f" Tensor slot_mapping, str isa, {_QUANTISATION}) -> ()": _reshape_and_cache,
    "cpu_attention_with_kv_cache(Tensor query, Tensor key_cache, Tensor value_cache, Tensor(a!) output,"
    " Tensor query_start_loc, Tensor seq_lens, float scale, bool causal, Tensor? alibi_slopes,"
    " int window_left, int window_right, Tensor block_table, float softcap, Tensor scheduler_metadata,"
    f" Tensor? sinks, {_QUANTISATION}) -> ()": _attention,
}
