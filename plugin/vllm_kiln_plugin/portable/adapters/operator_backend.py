"""What is common to the adapters for releases whose CPU back end calls C++ operators for attention."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from ...import_hooks import when_imported
from .. import cache, sampling
from ..registry import register
from . import lean_layers, shared
from .refusals import encoder_decoder_problems, refuse_unsupported

# Where vLLM has this hook, it runs before vLLM derives any setting from those that portable mode chooses.
_DEFAULTS = "apply_config_platform_defaults"


def install() -> None:
    shared.adapt_v1_engine()
    lean_layers.install()
    register("_C", _OPERATORS)
    when_imported("vllm.platforms.cpu", lambda module: _adapt_platform(module.CpuPlatform))
    when_imported("vllm.v1.worker.cpu_worker", _adapt_worker)


def _adapt_platform(platform: Any) -> None:
    check = platform.check_and_update_config.__func__
    has_defaults = hasattr(platform, _DEFAULTS)

    def check_and_update_config(cls: type, config: Any) -> None:
        if not has_defaults:
            _configure(config, encoder_decoder_problems)
        executor = config.parallel_config.distributed_executor_backend
        check(cls, config)
        # Some releases move even a lone worker to a process of its own, whatever this variable says.
        if executor == "uni" and os.environ.get("VLLM_ENABLE_V1_MULTIPROCESSING") == "0":
            config.parallel_config.distributed_executor_backend = executor

    platform.check_and_update_config = classmethod(check_and_update_config)
    if has_defaults:
        setattr(platform, _DEFAULTS, classmethod(lambda cls, config: _configure(config)))
    platform.import_kernels = classmethod(lambda cls: None)
    # Only a compiler needs attention to be one opaque operator, which costs two trips through PyTorch's C++.
    platform.opaque_attention_op = classmethod(lambda cls: False)


def _configure(config: Any, *checks: Any) -> None:
    """Refuse what the kernels lack, and choose vLLM's own PyTorch code for everything but attention."""
    from vllm.config import CompilationMode

    refuse_unsupported(config, *checks)
    if config.model_config is not None:
        config.model_config.enforce_eager = True
    config.compilation_config.mode = CompilationMode.NONE
    config.compilation_config.custom_ops = ["none"]


def _adapt_worker(module: Any) -> None:
    # The worker reads `sys.platform` only to ask for tcmalloc and libiomp, which the native kernels link to.
    module.sys = SimpleNamespace(**vars(sys) | {"platform": "portable"})
    # Automatic binding needs lscpu and a NUMA node for each worker, and piles containers on the same cores.
    module.CPUWorker._get_autobind_cpu_ids = lambda worker, selector: "nobind"


def map_slots(
    query_start_loc: torch.Tensor,
    positions: torch.Tensor,
    block_table: torch.Tensor,
    slot_mapping: torch.Tensor,
    block_size: int,
) -> None:
    requests = torch.repeat_interleave(query_start_loc.diff().long())
    count = len(requests)
    slot_mapping[:count] = cache.slots_of(block_table, requests, positions[:count], block_size)


_OPERATORS: dict[str, Callable[..., object]] = {
    # Binding memory to a NUMA node is only a speed-up, and Docker's default seccomp profile forbids it.
    "init_cpu_memory_env(int[] node_ids) -> ()": lambda node_ids: None,
    "compute_slot_mapping_kernel_impl(Tensor query_start_loc, Tensor positions, Tensor block_table,"
    " Tensor(a!) slot_mapping, int block_size) -> ()": map_slots,
    # There is one cache layout, whatever instruction set vLLM names.
    "cpu_attn_has_isa(str isa) -> bool": lambda isa: False,
    "greedy_argmax(Tensor logits) -> Tensor": sampling.greedy,
    "fused_gumbel_argmax(Tensor logits, Tensor seeds) -> Tensor": sampling.gumbel,
}
