"""vLLM 0.32: settling a `VllmConfig` for the portable kernels, before any weights are loaded."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..errors import UnsupportedError

_NATIVE = "an image with native kernels"


def configure(config: Any) -> None:
    """Refuse what the kernels lack, and choose vLLM's own PyTorch code for everything but attention."""
    from vllm.config import CompilationMode

    if config.model_config is not None:
        problems = [*_model_problems(config.model_config), *_setting_problems(config)]
        if problems:
            raise UnsupportedError("The portable CPU kernels do not support:\n- " + "\n- ".join(problems))
        config.model_config.enforce_eager = True
    config.compilation_config.mode = CompilationMode.NONE
    config.compilation_config.custom_ops = ["none"]


def _model_problems(model: Any) -> Iterator[str]:
    if model.quantization is not None:
        yield f"{model.quantization} quantisation. Use the model's unquantised weights, or {_NATIVE}."
    if model.is_moe:
        yield f"mixture-of-experts layers. Use a dense model, or {_NATIVE}."
    if model.use_mla:
        yield f"multi-head latent attention (MLA). Use a model with ordinary attention, or {_NATIVE}."
    if model.is_hybrid or model.is_attention_free or model.has_inner_state:
        yield f"state-space or linear-attention layers. Use a plain transformer, or {_NATIVE}."
    if model.is_diffusion:
        yield f"diffusion language models. Use an autoregressive model, or {_NATIVE}."
    if model.is_mm_prefix_lm:
        yield "bidirectional attention over image tokens. Add --language-model-only to serve text alone."


def _setting_problems(config: Any) -> Iterator[str]:
    cache_dtype = config.cache_config.cache_dtype
    if cache_dtype not in ("auto", str(config.model_config.dtype).removeprefix("torch.")):
        yield f"a KV cache in {cache_dtype}. Use --kv-cache-dtype auto."
    if config.speculative_config is not None:
        yield f"speculative decoding. Remove --speculative-config, or use {_NATIVE}."
    parallel = config.parallel_config
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        yield "context parallelism. Use --tensor-parallel-size instead."
    if config.use_v2_model_runner:
        yield "the V2 model runner. Unset VLLM_USE_V2_MODEL_RUNNER, and use neither watermarks nor HiSparse."
