"""The V0 engine of vLLM 0.6.4, whose steps contain either whole prompts or single tokens."""

from __future__ import annotations

from collections.abc import Iterator
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import torch

from ...import_hooks import when_imported
from .. import layers
from ..batch import Batch
from ..registry import register
from . import shared
from .refusals import encoder_decoder_problems, refuse_unsupported
from .sdpa_backend import Step, attend, keep_scoring, uncached_step


def install() -> None:
    shared.hide_native_kernels()
    register("_C_utils", shared.THREAD_OPERATORS)
    when_imported("vllm.platforms", _choose_platform)
    # The platform is chosen midway through importing most of the other modules.
    when_imported("vllm", _adapt_modules)


def _adapt_modules(vllm: Any) -> None:
    when_imported("vllm.config", _adapt_config)
    when_imported("vllm.model_executor.custom_op", _adapt_custom_operators)
    when_imported("vllm.model_executor.layers.linear", _adapt_linear_layers)
    when_imported("vllm.model_executor.layers.vocab_parallel_embedding", _adapt_output_layer)
    when_imported("vllm.attention.backends.torch_sdpa", _adapt_attention)


def _choose_platform(module: Any) -> None:
    from vllm.platforms.cpu import CpuPlatform

    module.current_platform = CpuPlatform()


def _adapt_config(module: Any) -> None:
    verify = module.VllmConfig.__post_init__

    def configure(config: Any) -> None:
        refuse_unsupported(config, encoder_decoder_problems, _problems)
        if config.model_config is not None:
            config.model_config.enforce_eager = True
        # The default backend, outlines, cannot be imported without this package, which images leave out.
        if config.decoding_config is not None and find_spec("pyairports") is None:
            config.decoding_config.guided_decoding_backend = "lm-format-enforcer"
        verify(config)

    module.VllmConfig.__post_init__ = configure


def _problems(config: Any) -> Iterator[str]:
    if config.device_config.device_type != "cpu":
        yield f"--device {config.device_config.device_type}. Remove it."
    if config.scheduler_config.num_scheduler_steps > 1:
        yield "multi-step scheduling. Remove --num-scheduler-steps."
    if config.lora_config is not None:
        yield "LoRA on vLLM 0.6. Merge the adapter into the model, or use a newer vLLM."
    if window := config.model_config.get_sliding_window():
        # Past the window's last whole block, the CPU runner drops blocks without saying where the rest begin.
        block_size = config.cache_config.block_size
        limit = window // block_size * block_size or window
        if config.model_config.max_model_len > limit:
            yield f"text longer than the sliding window on vLLM 0.6. Add --max-model-len {limit}."


def _adapt_custom_operators(module: Any) -> None:
    module.CustomOp.dispatch_forward = lambda operator: operator.forward_native


def _linear(method: Any, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return layers.linear(x, layer.weight, bias)


def _adapt_linear_layers(module: Any) -> None:
    module.UnquantizedLinearMethod.apply = _linear


def _adapt_output_layer(module: Any) -> None:
    module.UnquantizedEmbeddingMethod.apply = _linear


def _adapt_attention(module: Any) -> None:
    keep_scoring(module.TorchSDPABackendImpl)
    module.TorchSDPABackendImpl.forward = _forward
    module.TorchSDPABackend.copy_blocks = staticmethod(_copy_blocks)


def _copy_blocks(kv_caches: list[torch.Tensor], src_to_dists: torch.Tensor) -> None:
    sources, destinations = src_to_dists.T
    for kv_cache in kv_caches:
        kv_cache[:, destinations] = kv_cache[:, sources]


def _forward(
    layer: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    kv_cache: torch.Tensor,
    attn_metadata: Any,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    attn_type: Any = None,
) -> torch.Tensor:
    # vLLM makes the metadata anew for each step, and hands it to every layer.
    if not hasattr(attn_metadata, "portable_step"):
        causal = attn_type is None or attn_type.name == "DECODER"
        attn_metadata.portable_step = _step(attn_metadata, causal)
    return attend(layer, query, key, value, kv_cache, attn_metadata.portable_step)


def _step(metadata: Any, causal: bool) -> Step:
    lengths = metadata.seq_lens
    if metadata.is_prompt:
        return uncached_step([0, *accumulate(lengths)], causal, metadata.slot_mapping)
    batch = Batch(range(len(lengths) + 1), lengths, [causal] * len(lengths), metadata.block_tables)
    return Step(batch, metadata.slot_mapping)
