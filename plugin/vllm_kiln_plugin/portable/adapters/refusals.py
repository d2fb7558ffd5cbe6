"""What the portable kernels lack, read from any generation's `VllmConfig` before weights are loaded."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ..errors import UnsupportedError

NATIVE = "an image with native kernels"
# Where models' configurations count their experts. Before 0.18, vLLM has no `is_moe`.
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def refuse_unsupported(config: Any, *checks: Callable[[Any], Iterator[str]]) -> None:
    """Report every problem at once. `checks` yield those of one generation alone."""
    if config.model_config is None:
        return
    problems = [line for check in (_model_problems, _setting_problems, *checks) for line in check(config)]
    if problems:
        raise UnsupportedError("The portable CPU kernels do not support:\n- " + "\n- ".join(problems))


def _has(owner: Any, *features: str) -> bool:
    """A generation that has no name for a feature cannot load a model with it."""
    return any(getattr(owner, feature, False) for feature in features)


def _is_moe(model: Any) -> bool:
    if hasattr(model, "is_moe"):
        return bool(model.is_moe)
    text = model.hf_text_config
    return _has(text, *_EXPERT_COUNTS) or _has(getattr(text, "ffn_config", None), *_EXPERT_COUNTS)


def _model_problems(config: Any) -> Iterator[str]:
    model = config.model_config
    if model.quantization is not None:
        yield f"{model.quantization} quantisation. Use the model's unquantised weights, or {NATIVE}."
    if _is_moe(model):
        yield f"mixture-of-experts layers. Use a dense model, or {NATIVE}."
    if _has(model, "use_mla"):
        yield f"multi-head latent attention (MLA). Use a model with ordinary attention, or {NATIVE}."
    if _has(model, "is_hybrid", "is_attention_free", "has_inner_state"):
        yield f"state-space or linear-attention layers. Use a plain transformer, or {NATIVE}."
    if _has(model, "is_diffusion"):
        yield f"diffusion language models. Use an autoregressive model, or {NATIVE}."
    if _has(model, "is_mm_prefix_lm"):
        yield "bidirectional attention over image tokens. Add --language-model-only to serve text alone."


def _setting_problems(config: Any) -> Iterator[str]:
    cache_dtype = config.cache_config.cache_dtype
    if cache_dtype not in ("auto", str(config.model_config.dtype).removeprefix("torch.")):
        yield f"a KV cache in {cache_dtype}. Use --kv-cache-dtype auto."
    if config.speculative_config is not None:
        yield f"speculative decoding. Remove the --speculative-* options, or use {NATIVE}."
    sizes = ("decode_context_parallel_size", "prefill_context_parallel_size")
    if any(getattr(config.parallel_config, size, 1) > 1 for size in sizes):
        yield "context parallelism. Use --tensor-parallel-size instead."
    if _has(config, "use_v2_model_runner"):
        yield "the V2 model runner. Unset VLLM_USE_V2_MODEL_RUNNER, and use neither watermarks nor HiSparse."


def encoder_decoder_problems(config: Any) -> Iterator[str]:
    if config.model_config.is_encoder_decoder:
        yield "encoder-decoder models before vLLM 0.18. Use a decoder-only model, or a newer vLLM."
