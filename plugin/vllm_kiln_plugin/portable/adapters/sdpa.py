"""The V1 engine over the SDPA backend, as in vLLM 0.11.0."""

from __future__ import annotations

from typing import Any

import torch

from ...import_hooks import when_imported
from ..batch import Batch
from . import shared
from .refusals import encoder_decoder_problems, refuse_unsupported
from .sdpa_backend import Step, attend, keep_scoring, uncached_step

_BLOCK_SIZE_WITHOUT_IPEX = 16


def install() -> None:
    shared.adapt_v1_engine()
    when_imported("vllm.platforms.cpu", _adapt_platform)
    when_imported("vllm.v1.attention.backends.cpu_attn", _adapt_attention)
    when_imported("vllm.v1.structured_output.utils", shared.adapt_structured_output)
    when_imported("vllm.v1.worker.cpu_worker", _adapt_worker)


def _adapt_platform(module: Any) -> None:
    check = module.CpuPlatform.check_and_update_config

    def configure(platform: type, config: Any) -> None:
        from vllm.config import CompilationLevel

        refuse_unsupported(config, encoder_decoder_problems)
        if config.model_config is not None:
            config.model_config.enforce_eager = True
        config.compilation_config.level = CompilationLevel.NO_COMPILATION
        config.compilation_config.custom_ops = ["none"]
        # vLLM allows only the size that its native kernels were compiled for. The portable ones take any.
        block_size = config.cache_config.block_size or _BLOCK_SIZE_WITHOUT_IPEX
        config.cache_config.block_size = _BLOCK_SIZE_WITHOUT_IPEX
        check(config)
        config.cache_config.block_size = block_size

    module.CpuPlatform.check_and_update_config = classmethod(configure)


def _adapt_worker(module: Any) -> None:
    # Automatic binding needs lscpu and a NUMA node for each worker, and piles containers on the same cores.
    module.CPUWorker._get_autobind_cpu_ids = lambda worker, selector: "all"
    # A batch need not have its prompts first, and sorting it is all that limits vLLM to one cache group.
    module.CPUModelRunner._may_reorder_batch = lambda runner, scheduler_output: None


def _adapt_attention(module: Any) -> None:
    keep_scoring(module.TorchSDPABackendImpl)
    module.TorchSDPABackendImpl.forward = _forward
    module.TorchSDPAMetadataBuilderV1.build = _build


def _build(builder: Any, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
    common = common_attn_metadata
    starts = common.query_start_loc_cpu.tolist()
    slots = common.slot_mapping.long()
    # Only an encoder's attention is not causal, and an encoder has no cache.
    if not common.causal:
        return uncached_step(starts, False, slots)
    lengths = common.seq_lens_cpu.tolist()
    return Step(Batch(starts, lengths, [True] * len(lengths), common.block_table_tensor), slots)


def _forward(
    implementation: Any,
    layer: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    kv_cache: torch.Tensor,
    attn_metadata: Step | None,
) -> torch.Tensor:
    if attn_metadata is None:  # warming up
        return query
    return attend(implementation, query, key, value, kv_cache, attn_metadata)
