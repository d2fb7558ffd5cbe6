"""vLLM 0.32: its `torch.ops._C` signatures, mapped onto the portable kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...import_hooks import when_imported
from .. import cache, sampling
from ..attention import Scoring, paged_attention
from ..batch import Batch
from ..errors import UnsupportedError
from ..registry import register
from . import lean_layers, shared
from .refusals import refuse_unsupported

# vLLM makes one scheduler-metadata tensor for each step and cache group, and hands it to every layer.
_batch_by_step = WeakIdKeyDictionary()


def install() -> None:
    adapt_modules()
    lean_layers.install()
    register("_C", _OPERATORS)
    _call_attention_directly()


def _call_attention_directly() -> None:
    """As operators, each layer's attention would pass from Python through PyTorch's C++ and back four times."""
    torch.ops._C.cpu_attn_reshape_and_cache = _reshape_and_cache
    torch.ops._C.cpu_attention_with_kv_cache = attention
    # Only a compiler needs attention to be one opaque operator.
    never: Any = classmethod(lambda cls: False)
    when_imported("vllm.platforms.cpu", lambda it: setattr(it.CpuPlatform, "opaque_attention_op", never))


def adapt_modules() -> None:
    shared.hide_native_kernels()
    when_imported("vllm.platforms.cpu", _adapt_platform)
    when_imported("vllm.model_executor.layers.utils", shared.adapt_linear_layers)


def _adapt_platform(module: Any) -> None:
    module.CpuPlatform.import_kernels = classmethod(lambda cls: None)
    module.CpuPlatform.apply_config_platform_defaults = classmethod(lambda cls, config: _configure(config))


def _configure(config: Any) -> None:
    """Refuse what the kernels lack, and choose vLLM's own PyTorch code for everything but attention."""
    from vllm.config import CompilationMode

    refuse_unsupported(config)
    if config.model_config is not None:
        config.model_config.enforce_eager = True
    config.compilation_config.mode = CompilationMode.NONE
    config.compilation_config.custom_ops = ["none"]


def _compute_slot_mapping(
    query_start_loc: torch.Tensor,
    positions: torch.Tensor,
    block_table: torch.Tensor,
    slot_mapping: torch.Tensor,
    block_size: int,
) -> None:
    requests = torch.repeat_interleave(query_start_loc.diff().long())
    count = len(requests)
    slot_mapping[:count] = cache.slots_of(block_table, requests, positions[:count], block_size)


def _reshape_and_cache(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    isa: str,
    k_scale: float,
    v_scale: float,
    kv_cache_dtype: str,
) -> None:
    require_plain_cache(key_cache, key)
    cache.write(key_cache, value_cache, key, value, slot_mapping)


def attention(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    output: torch.Tensor,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    scale: float,
    causal: bool,
    alibi_slopes: torch.Tensor | None,
    sliding_window: int,
    block_table: torch.Tensor,
    softcap: float,
    scheduler_metadata: torch.Tensor,
    sinks: torch.Tensor | None,
    dynamic_causal: torch.Tensor | None,
    k_scale: float,
    v_scale: float,
    kv_cache_dtype: str,
) -> None:
    require_plain_cache(key_cache, query)
    batch = _batch_by_step.get(scheduler_metadata)
    if batch is None:
        is_causal = [causal] * len(seq_lens) if dynamic_causal is None else dynamic_causal.bool().tolist()
        batch = Batch(query_start_loc.tolist(), seq_lens.tolist(), is_causal, block_table)
        _batch_by_step[scheduler_metadata] = batch
    window = sliding_window if sliding_window > 0 else None
    scoring = Scoring(scale, window, softcap or None, alibi_slopes, sinks)
    paged_attention(output, query, key_cache, value_cache, batch, scoring)


def require_plain_cache(key_cache: torch.Tensor, activations: torch.Tensor) -> None:
    if key_cache.dtype != activations.dtype:
        raise UnsupportedError(
            f"The portable kernels cannot keep {activations.dtype} keys in a {key_cache.dtype} cache. "
            "Use --kv-cache-dtype auto."
        )


COMMON_OPERATORS: dict[str, Callable[..., object]] = {
    # Binding memory to a NUMA node is only a speed-up, and Docker's default seccomp profile forbids it.
    "init_cpu_memory_env(int[] node_ids) -> ()": lambda node_ids: None,
    "compute_slot_mapping_kernel_impl(Tensor query_start_loc, Tensor positions, Tensor block_table,"
    " Tensor(a!) slot_mapping, int block_size) -> ()": _compute_slot_mapping,
}

_OPERATORS: dict[str, Callable[..., object]] = {
    **COMMON_OPERATORS,
    **shared.GELU_OPERATORS,
    # There is one cache layout, whatever instruction set vLLM names.
    "cpu_attn_has_isa(str isa) -> bool": lambda isa: False,
    "get_scheduler_metadata(int num_reqs, int num_heads, int num_kv_heads, int head_dim, Tensor seq_lens,"
    " ScalarType dtype, Tensor query_start_loc, bool causal, int window, str isa, bool enable_kv_split,"
    " Tensor? dynamic_causal, str kv_cache_dtype) -> Tensor": lambda *step: torch.empty(0),
    "greedy_argmax(Tensor logits) -> Tensor": sampling.greedy,
    "fused_gumbel_argmax(Tensor logits, Tensor seeds) -> Tensor": sampling.gumbel,
}
