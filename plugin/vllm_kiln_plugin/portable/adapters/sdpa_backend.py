"""vLLM 0.6 and 0.11.0 keep a flat cache and attend in `TorchSDPABackendImpl`, which these replace.

Its operators alone would not do: they take no window and no soft cap, and chunked prompts need IPEX.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from .. import cache
from ..attention import Scoring, paged_attention
from ..batch import Batch


@dataclass(frozen=True)
class Step:
    """With `uncached`, the batch reads the step's own keys, and the cache is only written."""

    batch: Batch
    slots: torch.Tensor
    uncached: bool = False


def uncached_step(starts: Sequence[int], causal: bool, slots: torch.Tensor) -> Step:
    """Whole prompts. Their keys stand in for a cache that has one token in each block."""
    lengths = [stop - start for start, stop in pairwise(starts)]
    table = torch.tensor(starts[:-1])[:, None] + torch.arange(max(lengths))
    return Step(Batch(starts, lengths, [causal] * len(lengths), table), slots, uncached=True)


def keep_scoring(implementation: Any) -> None:
    """Give each layer a `scoring`. vLLM's constructor would refuse a soft cap, or drop it."""
    initialise = implementation.__init__
    signature = inspect.signature(initialise)

    @functools.wraps(initialise)
    def initialise_with_scoring(layer: Any, *args: Any, **kwargs: Any) -> None:
        arguments = signature.bind(layer, *args, **kwargs).arguments
        soft_cap = arguments.pop("logits_soft_cap", None)
        initialise(**arguments)
        layer.scoring = Scoring(layer.scale, layer.sliding_window, soft_cap or None, layer.alibi_slopes)

    implementation.__init__ = initialise_with_scoring


def attend(
    layer: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    kv_cache: torch.Tensor,
    step: Step,
) -> torch.Tensor:
    """Activations are [tokens, heads * head size]. The cache is [2, blocks, the rest], or empty."""
    heads = layer.num_kv_heads
    size = layer.head_size
    query = query.view(-1, layer.num_heads, size)
    key = key.view(-1, heads, size)
    value = value.view(-1, heads, size)
    if kv_cache.numel():
        key_cache, value_cache = kv_cache.unflatten(2, (heads, -1, size))
        cache.write(key_cache, value_cache, key, value, step.slots)
    if step.uncached:
        key_cache = _one_token_blocks(key)
        value_cache = _one_token_blocks(value)
    output = query.new_empty(query.shape)
    paged_attention(output, query, key_cache, value_cache, step.batch, layer.scoring)
    return output.flatten(1)


def _one_token_blocks(tokens: torch.Tensor) -> torch.Tensor:
    return tokens.new_empty((len(tokens), tokens.shape[1], 1, tokens.shape[2])).copy_(tokens[:, :, None])
