"""The shorter ways must give what vLLM's own code gives."""

import pytest
import torch
from portable_harness import DTYPES
from vllm import ir
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

from vllm_kiln_plugin.portable import rotary


@pytest.fixture(autouse=True)
def configured():
    torch.manual_seed(0)
    with set_current_vllm_config(VllmConfig()), torch.inference_mode():
        yield


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("options", [{}, {"var_hidden_size": 16}, {"has_weight": False}], ids=str)
def test_norms(dtype, options):
    layer = RMSNorm(64, eps=0.1, dtype=dtype, **options)
    weight = layer.weight.normal_() if layer.has_weight else None
    x, residual = torch.randn(2, 5, 3, 64).to(dtype)
    settings = (weight, 0.1, options.get("var_hidden_size"))
    torch.testing.assert_close(layer(x), ir.ops.rms_norm(x, *settings))
    expected = ir.ops.fused_add_rms_norm(x.clone(), residual.clone(), *settings)
    torch.testing.assert_close(layer(x, residual), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("turned", "neox"), [(32, True), (16, True), (32, False)])
def test_rotation_follows_positions_that_change_in_place(dtype, turned, neox):
    layers = [RotaryEmbedding(32, turned, 512, base, neox, dtype) for base in (100, 10000)]
    positions = torch.zeros(7, dtype=torch.int64)
    rotary.turns.cache_clear()
    for layer in layers * 2:
        query, key, _ = torch.randn(7, 8 * 32).to(dtype).split([128, 64, 64], dim=1)
        for _ in range(2):
            positions.random_(512)
            table = layer.cos_sin_cache.double()
            exact = layer.forward_static(positions, query.double(), key.double(), 32, turned, table, neox)
            tolerance = 4 * torch.finfo(dtype).eps
            actual = [part.double() for part in layer(positions, query, key)]
            torch.testing.assert_close(actual, list(exact), rtol=tolerance, atol=tolerance)
    assert rotary.turns.cache_info().misses == (8 if turned == 32 and neox else 0)
