import pytest
import torch
from portable_harness import DTYPES, vllm_ops
from portable_paged_layer import Features, PagedLayer

from vllm_kiln_plugin.portable import attention, batch
from vllm_kiln_plugin.portable.errors import UnsupportedError

FEATURES = {
    "plain": Features(),
    "window": Features(window=21),
    "window-of-one": Features(window=1),
    "soft-cap": Features(soft_cap=2.0),
    "alibi": Features(alibi=True),
    "sinks": Features(sinks=True),
    "everything": Features(window=40, soft_cap=3.0, alibi=True, sinks=True),
    "encoder": Features(causal=False),
    "encoder-window": Features(causal=False, window=9),
    "encoder-alibi": Features(causal=False, alibi=True),
}
each_feature = pytest.mark.parametrize("features", FEATURES.values(), ids=FEATURES)


@each_feature
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("seed", range(3))
def test_mixed_steps_match_dense_attention(seed, dtype, features):
    layer = PagedLayer(seed * 100 + DTYPES.index(dtype), dtype, features)
    layer.check_step({"a": 130, "b": 1, "c": layer.random.randint(2, 40)})
    layer.share_prefix("hit", "a", 128 // layer.block_size)
    layer.check_step({"a": 1, "hit": layer.random.randint(2, 20), "b": 1, "c": layer.random.randint(2, 40)})
    for _ in range(2):
        names = layer.random.sample(["a", "b", "c", "hit"], 4)
        layer.check_step({name: layer.random.choice([1, 1, 1, 2, 17]) for name in names})


@each_feature
def test_small_memory_limits_do_not_change_the_result(features, monkeypatch):
    monkeypatch.setattr(attention, "SCORE_LIMIT", 700)
    monkeypatch.setattr(batch, "GATHER_LIMIT", 9000)
    layer = PagedLayer(7, torch.float32, features)
    layer.check_step({"a": 70, "b": 33, "c": 5})
    layer.check_step({"a": 45, "b": 1, "c": 1})
    layer.check_step({"a": 1, "b": 1, "c": 1})


@pytest.mark.parametrize("soft_cap", [0.0, 2.0])
def test_cross_attention_may_have_more_queries_than_keys(soft_cap):
    layer = PagedLayer(1, torch.float32, Features(causal=False, soft_cap=soft_cap))
    layer.append({"a": 5, "b": 150, "c": 40})
    layer.check_attention({"a": 12, "b": 3, "c": 1})


def test_each_request_may_choose_causality():
    layer = PagedLayer(2, torch.float32, Features(causal=False))
    layer.check_step({"a": 20, "b": 20}, dynamic_causal=[True, False])
    layer.check_step({"a": 9, "b": 9}, dynamic_causal=[False, True])


@pytest.fixture
def fused_calls(monkeypatch):
    """(batch size, queries, keys) of each call to PyTorch's attention."""
    calls, real = [], attention.scaled_dot_product_attention

    def recording(query, key, *args, **kwargs):
        calls.append((len(query), query.shape[2], key.shape[2]))
        return real(query, key, *args, **kwargs)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", recording)
    return calls


def test_decoding_requests_share_a_call_but_a_long_one_pads_nobody(fused_calls):
    layer = PagedLayer(3, torch.float32, Features())
    lengths = {"long": 900} | {index: 3 + 7 * index for index in range(12)}
    layer.append(lengths)
    layer.check_attention(dict.fromkeys(lengths, 1))
    assert [(requests, keys) for requests, _, keys in fused_calls] == [(1, 900), (12, 80)]


def test_a_long_prompt_is_masked_in_bounded_slices(fused_calls, monkeypatch):
    monkeypatch.setattr(attention, "SCORE_LIMIT", 20_000)
    layer = PagedLayer(4, torch.float32, Features())
    layer.append({"a": 500})
    layer.check_attention({"a": 200})
    assert max(queries * keys for _, queries, keys in fused_calls) <= 20_000


def test_padding_is_not_written_to_the_cache():
    key_cache, value_cache = torch.zeros(3, 2, 32, 8).chunk(2, dim=2)
    key, value = torch.rand(2, 4, 2, 8) + 1
    vllm_ops.cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, torch.tensor([17, -1, 2]), "vec")
    for cached, new in ((key_cache, key), (value_cache, value)):
        expected = torch.zeros(3, 2, 16, 8)
        expected[1, :, 1], expected[0, :, 2] = new[0], new[2]
        assert torch.equal(cached, expected)


def test_a_quantised_cache_is_refused():
    cached, new = torch.zeros(1, 1, 16, 8, dtype=torch.uint8), torch.ones(1, 1, 8)
    with pytest.raises(UnsupportedError, match="--kv-cache-dtype auto"):
        vllm_ops.cpu_attn_reshape_and_cache(
            new, new, cached, cached, torch.tensor([0]), "vec", kv_cache_dtype="fp8"
        )
