"""What the portable kernels lack, read from any generation's `VllmConfig` before weights are loaded."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ..errors import CARD, NATIVE, refusal
from . import model_layers

# The kinds of quantised weights for which cpu-native has kernels.
_NATIVE_QUANTISATIONS = ("awq", "gptq", "auto_awq", "auto_gptq")
# Where models' configurations count their experts. Before 0.18, vLLM has no `is_moe`.
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def refuse_unsupported(config: Any, *checks: Callable[[Any], Iterator[str]]) -> None:
    """Report every problem at once. `checks` yield those of one generation alone."""
    if config.model_config is None:
        return
    problems: list[str] = []
    for check in (_model_problems, _setting_problems, *checks):
        problems += check(config)
    if problems:
        raise refusal(problems)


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
        device = f"{NATIVE} on a CPU with AVX-512" if model.quantization in _NATIVE_QUANTISATIONS else CARD
        yield f"{model.quantization} quantisation. Use the model's unquantised weights, or {device}."
    if _is_moe(model):
        yield from _expert_problems(config)
    if _has(model.hf_text_config, "index_topk"):
        yield f"sparse attention, as in DeepSeek-V3.2. Use {CARD}."
    elif _has(model, "use_mla") and not model_layers.serves_latent_attention():
        yield f"a compressed MLA cache on this vLLM. Set VLLM_MLA_DISABLE=1, or use {CARD}."
    if _has(model, "is_hybrid", "is_attention_free", "has_inner_state"):
        yield f"state-space or linear-attention layers. Use a plain transformer, or {NATIVE}."
    if _has(model, "is_diffusion"):
        yield f"diffusion language models. Use an autoregressive model, or {CARD}."
    if _has(model, "is_mm_prefix_lm"):
        yield f"bidirectional attention over image tokens. Add --language-model-only for text, or use {CARD}."


def _expert_problems(config: Any) -> Iterator[str]:
    if not model_layers.serves_experts():
        yield f"mixture-of-experts layers on this vLLM. Use another vLLM release, or {NATIVE}."
    # vLLM's CPU layer takes no notice of which experts a worker has.
    parallel = config.parallel_config
    if _has(parallel, "enable_expert_parallel") or getattr(parallel, "data_parallel_size", 1) > 1:
        yield f"expert or data parallelism for a mixture of experts. Use --tensor-parallel-size, or {CARD}."
    if config.lora_config is not None:
        yield f"LoRA for a mixture of experts. Merge the adapter into the weights, or use {CARD}."


def _setting_problems(config: Any) -> Iterator[str]:
    cache_dtype = config.cache_config.cache_dtype
    if cache_dtype not in ("auto", str(config.model_config.dtype).removeprefix("torch.")):
        yield f"a KV cache in {cache_dtype}. Use --kv-cache-dtype auto, or {CARD}."
    if config.speculative_config is not None:
        yield f"speculative decoding. Remove the --speculative-* options, or use {NATIVE}."
    sizes = ("decode_context_parallel_size", "prefill_context_parallel_size")
    if any(getattr(config.parallel_config, size, 1) > 1 for size in sizes):
        yield f"context parallelism. Use --tensor-parallel-size, or {CARD}."
    if _has(config, "use_v2_model_runner"):
        yield "the V2 model runner. Unset VLLM_USE_V2_MODEL_RUNNER, and use neither watermarks nor HiSparse."


def encoder_decoder_problems(config: Any) -> Iterator[str]:
    if config.model_config.is_encoder_decoder:
        yield "encoder-decoder models on this vLLM. Use the cpu device, which has a newer one."
