"""vLLM 0.32: its `torch.ops._C` signatures, mapped onto the portable kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ...import_hooks import when_imported
from .. import cache, layers, sampling
from ..attention import Scoring, paged_attention
from ..batch import Batch
from ..errors import UnsupportedError
from ..registry import register
from .v0_32_config import configure

# vLLM makes one scheduler-metadata tensor for each step and cache group, and hands it to every layer.
_batch_by_step = WeakIdKeyDictionary()


def install() -> None:
    register("_C", _OPERATORS)
    when_imported("vllm.platforms.cpu", _adapt_platform)
    when_imported("vllm.model_executor.layers.utils", _adapt_linear_layers)


def _adapt_platform(module: Any) -> None:
    # A native library would define the same operators again, which aborts the process.
    module.CpuPlatform.import_kernels = classmethod(lambda cls: None)
    module.CpuPlatform.apply_config_platform_defaults = classmethod(lambda cls, config: configure(config))


def _adapt_linear_layers(module: Any) -> None:
    # On CPUs with AMX, vLLM would repack small weights for a native kernel and drop the originals.
    module.check_cpu_sgl_kernel = lambda n, k, dtype: False
    module.cpu_unquantized_gemm = lambda layer, x, weight, bias=None: layers.linear(x, weight, bias)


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
    _require_plain_cache(key_cache, key)
    cache.write(key_cache, value_cache, key, value, slot_mapping)


def _attention(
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
    _require_plain_cache(key_cache, query)
    batch = _batch_by_step.get(scheduler_metadata)
    if batch is None:
        is_causal = [causal] * len(seq_lens) if dynamic_causal is None else dynamic_causal.bool().tolist()
        batch = Batch(query_start_loc.tolist(), seq_lens.tolist(), is_causal, block_table)
        _batch_by_step[scheduler_metadata] = batch
    window = sliding_window if sliding_window > 0 else None
    scoring = Scoring(scale, window, softcap or None, alibi_slopes, sinks)
    paged_attention(output, query, key_cache, value_cache, batch, scoring)


def _require_plain_cache(key_cache: torch.Tensor, activations: torch.Tensor) -> None:
    if key_cache.dtype != activations.dtype:
        raise UnsupportedError(
            f"The portable kernels cannot keep {activations.dtype} keys in a {key_cache.dtype} cache. "
            "Use --kv-cache-dtype auto."
        )


_OPERATORS: dict[str, Callable[..., object]] = {
    # Binding memory to a NUMA node is only a speed-up, and Docker's default seccomp profile forbids it.
    "init_cpu_memory_env(int[] node_ids) -> ()": lambda node_ids: None,
    # There is one cache layout, whatever instruction set vLLM names.
    "cpu_attn_has_isa(str isa) -> bool": lambda isa: False,
    "get_scheduler_metadata(int num_reqs, int num_heads, int num_kv_heads, int head_dim, Tensor seq_lens,"
    " ScalarType dtype, Tensor query_start_loc, bool causal, int window, str isa, bool enable_kv_split,"
    " Tensor? dynamic_causal, str kv_cache_dtype) -> Tensor": lambda *step: torch.empty(0),
    "compute_slot_mapping_kernel_impl(Tensor query_start_loc, Tensor positions, Tensor block_table,"
    " Tensor(a!) slot_mapping, int block_size) -> ()": _compute_slot_mapping,
    "cpu_attn_reshape_and_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache,"
    " Tensor slot_mapping, str isa, float k_scale, float v_scale,"
    " str kv_cache_dtype) -> ()": _reshape_and_cache,
    "cpu_attention_with_kv_cache(Tensor query, Tensor key_cache, Tensor value_cache, Tensor(a!) output,"
    " Tensor query_start_loc, Tensor seq_lens, float scale, bool causal, Tensor? alibi_slopes,"
    " int sliding_window, Tensor block_table, float softcap, Tensor scheduler_metadata, Tensor? sinks,"
    " Tensor? dynamic_causal, float k_scale, float v_scale, str kv_cache_dtype) -> ()": _attention,
    "greedy_argmax(Tensor logits) -> Tensor": sampling.greedy,
    "fused_gumbel_argmax(Tensor logits, Tensor seeds) -> Tensor": sampling.gumbel,
    "gelu_new(Tensor(a!) output, Tensor x) -> ()": layers.gelu_tanh,
    "gelu_fast(Tensor(a!) output, Tensor x) -> ()": layers.gelu_tanh,
    "gelu_quick(Tensor(a!) output, Tensor x) -> ()": layers.gelu_sigmoid,
}
