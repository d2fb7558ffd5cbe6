import random

import pytest
import torch
from generation_layers import HEAD_SIZE, HEADS, KV_HEADS, SCALE, SERIES, Layer

WIDTHS = [heads * HEAD_SIZE for heads in (HEADS, KV_HEADS, KV_HEADS)]


def dense(tokens, window=None, soft_cap=None, slopes=None, encoder=False):
    query, key, value = (part.unflatten(1, (-1, HEAD_SIZE)) for part in tokens.double().split(WIDTHS, 1))
    key, value = (part.repeat_interleave(HEADS // KV_HEADS, 1) for part in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * SCALE
    behind = torch.arange(len(key))[:, None] - torch.arange(len(key))
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    if slopes:
        scores -= torch.tensor(slopes)[:, None, None] * behind
    visible = ((behind >= 0) | encoder) & (behind.abs() < (window or len(key)))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), value).flatten(
        1
    )


def check(config, schedule, block_size=16, **features):
    """`schedule` holds, for each step, how many tokens each request has after it."""
    torch.manual_seed(0)
    dtype, lengths = config.model_config.dtype, schedule[-1]
    requests = [torch.randn(length, sum(WIDTHS)).to(dtype) for length in lengths]
    exact = [dense(tokens, **features) for tokens in requests]
    width = max(lengths) // block_size + 1
    blocks = random.Random(0).sample(range(width * len(lengths)), width * len(lengths))
    table = [blocks[index :: len(lengths)] for index in range(len(lengths))]
    layer = Layer(config, len(blocks), block_size, **features)
    tolerance = max(torch.finfo(dtype).eps, 1e-4)
    for before, after in zip([[0] * len(lengths), *schedule], schedule, strict=False):
        spans = list(map(range, before, after))
        tokens, expected = (
            torch.cat([rows[span] for rows, span in zip(each, spans, strict=True)])
            for each in (requests, exact)
        )
        output = layer.step(*tokens.split(WIDTHS, 1), spans, table)
        torch.testing.assert_close(output.double(), expected, rtol=tolerance, atol=1e-4)


def prompts_then_tokens():
    # From 0.11 on, a step may hold part of a prompt beside other requests' single tokens.
    chunks = [(200, 1, 36)] if SERIES > 6 else []
    return [*chunks, (530, 2, 37), (531, 3, 38), (532, 4, 39)]


@pytest.mark.parametrize(("dtype", "block_size"), [("float32", 16), ("bfloat16", 128), ("float16", 2048)])
def test_prompts_and_decoding_match_the_dense_formula(make_config, dtype, block_size):
    check(make_config(dtype=dtype, block_size=block_size), prompts_then_tokens(), block_size)


@pytest.mark.parametrize("features", [{"window": 20}, {"soft_cap": 1.5}, {"slopes": [0.5, 0.25, 0.1, 0.01]}])
def test_a_layers_features_reach_the_kernel(make_config, features):
    check(make_config(dtype="float32"), prompts_then_tokens(), **features)


def test_an_encoder_attends_both_ways_with_no_cache(make_config):
    check(make_config(dtype="float32"), [(9, 1, 37)], encoder=True)


if SERIES == 6:

    def test_a_forked_sequence_gets_a_copy_of_its_block(make_config):
        layer = Layer(make_config(), blocks=3, block_size=16)
        expected = layer.cache.normal_()[:, [0, 1, 0]]
        layer.backend.copy_blocks([layer.cache], torch.tensor([[0, 2]]))
        assert torch.equal(layer.cache, expected)
