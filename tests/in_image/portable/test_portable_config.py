from types import SimpleNamespace

import portable_harness  # noqa: F401
import pytest
import torch

from vllm_kiln_plugin.portable.errors import UnsupportedError

REFUSED_MODELS = {
    "is_moe": "mixture-of-experts",
    "use_mla": "MLA",
    "is_hybrid": "state-space",
    "is_attention_free": "state-space",
    "has_inner_state": "state-space",
    "is_diffusion": "diffusion",
    "is_mm_prefix_lm": "--language-model-only",
}


@pytest.fixture
def config():
    """vLLM's own settings, but a stand-in for the model's, which would need a model to read."""
    from vllm.config import CacheConfig, CompilationConfig, CompilationMode, ParallelConfig

    return SimpleNamespace(
        model_config=SimpleNamespace(
            quantization=None, dtype=torch.bfloat16, **dict.fromkeys(REFUSED_MODELS, False)
        ),
        cache_config=CacheConfig(),
        parallel_config=ParallelConfig(),
        compilation_config=CompilationConfig(mode=CompilationMode.VLLM_COMPILE, custom_ops=["all"]),
        speculative_config=None,
        use_v2_model_runner=False,
    )


def settle(config):
    from vllm.platforms import current_platform

    current_platform.apply_config_platform_defaults(config)


@pytest.mark.parametrize("cache_dtype", ["auto", "bfloat16"])
def test_nothing_is_compiled_and_custom_operators_are_off(config, cache_dtype):
    from vllm.config import CompilationMode

    config.cache_config.cache_dtype = cache_dtype
    settle(config)
    assert config.model_config.enforce_eager
    assert config.compilation_config.mode == CompilationMode.NONE
    assert config.compilation_config.custom_ops == ["none"]


@pytest.mark.parametrize(("trait", "message"), REFUSED_MODELS.items())
def test_a_model_that_needs_other_kernels_is_refused(config, trait, message):
    from vllm.config import ModelConfig

    assert hasattr(ModelConfig, trait)
    setattr(config.model_config, trait, True)
    with pytest.raises(UnsupportedError, match=message):
        settle(config)


def test_all_problems_are_reported_together(config):
    config.model_config.quantization = "awq"
    config.cache_config.cache_dtype = "fp8"
    config.parallel_config.decode_context_parallel_size = 2
    config.speculative_config = object()
    config.use_v2_model_runner = True
    with pytest.raises(UnsupportedError, match=r"(?s)awq.*fp8.*speculative.*context parallelism.*V2"):
        settle(config)
