"""Binds the layers that only some models have: mixtures of experts, and multi-head latent attention (MLA).

vLLM's own code routes the tokens and keeps the cache. Nothing is bound until a model imports that code, and a
model whose code was not found as expected stays refused.
"""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ...import_hooks import after_call, when_imported
from .. import experts, latent_attention
from ..errors import CARD, refusal

# vLLM's CPU layer for unquantised experts is in the first module up to 0.27, and then in the second.
_WHOLE_LAYER = "vllm.model_executor.layers.fused_moe.cpu_fused_moe"
_MODULAR_LAYER = "vllm.model_executor.layers.fused_moe.experts.cpu_moe"
_MLA_BACKEND = "vllm.v1.attention.backends.mla.cpu_mla"

_bound: set[str] = set()


def install() -> None:
    when_imported(_WHOLE_LAYER, _bind_whole_layer)
    when_imported(_MODULAR_LAYER, _bind_modular_layer)
    if _exists(_MLA_BACKEND):
        when_imported(_MLA_BACKEND, _bind_mla)
        when_imported("vllm.platforms.cpu", _choose_plain_mla)
    else:
        # vLLM's models then expand the latent vectors to keys and values, for ordinary attention.
        os.environ.setdefault("VLLM_MLA_DISABLE", "1")


def serves_experts() -> bool:
    return _is_bound(_WHOLE_LAYER) or _is_bound(_MODULAR_LAYER)


def serves_latent_attention() -> bool:
    return _is_bound(_MLA_BACKEND)


def _is_bound(module_name: str) -> bool:
    if _exists(module_name):
        importlib.import_module(module_name)
    return module_name in _bound


def _exists(module_name: str) -> bool:
    """Whether the module is installed. Asking `find_spec` for it would import its packages."""
    package, *parts = module_name.split(".")
    spec = importlib.util.find_spec(package)
    folders = spec.submodule_search_locations if spec else None
    return any(Path(folder, *parts).with_suffix(".py").is_file() for folder in folders or ())


def _replace(owner: Any, name: str, kernel: Callable[..., object]) -> bool:
    """Put `kernel` in place of a function, if it knows all of that one's parameters and needs no others."""
    if not hasattr(owner, name):
        return False
    theirs = inspect.signature(getattr(owner, name))
    try:
        inspect.signature(kernel).bind(**theirs.parameters)
    except TypeError:
        return False

    def call_by_name(*args: Any, **kwargs: Any) -> object:
        return kernel(**theirs.bind(*args, **kwargs).arguments)

    setattr(owner, name, call_by_name)
    return True


def _bind_whole_layer(module: Any) -> None:
    layer = getattr(module, "CPUFusedMOE", None)
    if layer is None:
        return
    if hasattr(layer, "check_grouped_gemm"):
        if not _bind_expert_kernels(module):
            return
        layer.check_grouped_gemm = lambda self, weights: (True, "vec")
    # Otherwise the layer is plain PyTorch already. On x86, vLLM 0.11 would pass it over for IPEX's.
    elif hasattr(module, "IPEXFusedMOE"):
        module.IPEXFusedMOE = layer
    after_call(_WHOLE_LAYER, "CPUFusedMOE.__init__", _check_experts)
    _bound.add(_WHOLE_LAYER)


def _bind_modular_layer(module: Any) -> None:
    layer = getattr(module, "CPUUnquantizedExperts", None)
    if "process_weights_after_loading" in getattr(layer, "__dict__", ()) and _bind_expert_kernels(module):
        after_call(_MODULAR_LAYER, "CPUUnquantizedExperts.process_weights_after_loading", _check_experts)
        _bound.add(_MODULAR_LAYER)


def _bind_expert_kernels(module: Any) -> bool:
    # There is one layout of the weights, whatever instruction set vLLM names.
    if not _replace(module, "cpu_prepack_moe_weight", lambda weight, isa: weight.data):
        return False
    return _replace(module, "cpu_fused_moe", _fused_moe)


def _fused_moe(
    input: torch.Tensor,
    w13: torch.Tensor,
    w2: torch.Tensor,
    w13_bias: torch.Tensor | None,
    w2_bias: torch.Tensor | None,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    act: str,
    isa: str,
    skip_weighted: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    # With `skip_weighted`, vLLM has already multiplied the input by the router's weights.
    shares = torch.ones_like(topk_weights) if skip_weighted else topk_weights
    up = experts.Projection(w13, w13_bias)
    down = experts.Projection(w2, w2_bias)
    mixed = experts.mix(input, up, act, down, topk_ids, shares)
    return mixed.to(input.dtype) if out is None else out.copy_(mixed)


def _check_experts(implementation: Any, layer: Any) -> None:
    """Refuse the settings that vLLM's CPU layer would drop without a word. Only the built layer shows them."""
    activation = getattr(layer.activation, "value", layer.activation)
    is_plain_top_k = not layer.use_grouped_topk and layer.custom_routing_function is None
    problems = []
    if is_plain_top_k and layer.scoring_func == "softmax" and layer.e_score_correction_bias is not None:
        problems.append("a softmax router with a bias for each expert")
    if activation not in experts.ACTIVATIONS:
        problems.append(f"experts with the activation {activation}")
    limit = getattr(layer, "swiglu_limit", None)
    if limit and (activation, limit) != ("swigluoai", experts.SWIGLU_LIMIT):
        problems.append(f"experts whose activation is limited to {limit}")
    if problems:
        raise refusal([f"{problem}. Use {CARD}." for problem in problems])


def _bind_mla(module: Any) -> None:
    if _replace(getattr(module, "ops", None), "mla_decode_kvcache_cpu", _decode_mla):
        _bound.add(_MLA_BACKEND)


def _decode_mla(
    out: torch.Tensor,
    query: torch.Tensor,
    kv_cache: torch.Tensor,
    scale: float,
    block_tables: torch.Tensor,
    seq_lens: torch.Tensor,
) -> None:
    latent_attention.decode(out, query, kv_cache, scale, block_tables, seq_lens)


def _choose_plain_mla(module: Any) -> None:
    """On a CPU with AMX, vLLM would choose another back end, which is native throughout."""
    settle = module.CpuPlatform.check_and_update_config.__func__

    def check_and_update_config(cls: Any, config: Any) -> None:
        if config.model_config is not None and config.model_config.use_mla:
            config.attention_config.backend = module.AttentionBackendEnum.CPU_MLA
        settle(cls, config)

    module.CpuPlatform.check_and_update_config = classmethod(check_and_update_config)
