"""Attention over a paged cache: the one implementation behind every vLLM generation's operators."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.nn.functional import scaled_dot_product_attention

from .batch import Batch, Decodes, Prefill

# A prompt is attended in slices of queries, so that memory does not grow with the square of its length.
SCORE_LIMIT = 1 << 22
SLICE_QUERIES = 512


@dataclass(frozen=True)
class Scoring:
    """How a layer turns queries and keys into weights."""

    scale: float
    window: int | None = None  # a query sees the keys that are fewer than this many positions away
    soft_cap: float | None = None
    alibi_slopes: torch.Tensor | None = None  # [heads]
    sinks: torch.Tensor | None = None  # [heads]: the score of one more key, whose value is zero

    @property
    def fused(self) -> bool:
        """Whether PyTorch's fused attention, which never stores all the scores, can compute it."""
        return self.soft_cap is None and self.alibi_slopes is None and self.sinks is None


def paged_attention(
    output: torch.Tensor,
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    batch: Batch,
    scoring: Scoring,
) -> None:
    """Fill `output`, which like `query` is [tokens, heads, head size]. The step's keys are already cached."""
    plan = batch.plan(key_cache, scoring.window)
    by_kv_head = (query.shape[0], key_cache.shape[1], query.shape[1] // key_cache.shape[1], query.shape[2])
    # Always float32: without a BLAS for 16-bit floats, PyTorch's attention is some 20 times slower in them.
    output = output.view(by_kv_head)
    query = query.float().view(by_kv_head)
    for decodes in plan.decodes:
        key = decodes.reader.read(key_cache).float()
        value = decodes.reader.read(value_cache).float()
        if decodes.rows.shape[0] == by_kv_head[0]:  # The usual step, in which every row decodes.
            output.copy_(_decode(query, key, value, decodes, scoring))
        else:
            output[decodes.rows] = _decode(query[decodes.rows], key, value, decodes, scoring).to(output.dtype)
    for prefill in plan.prefills:
        key = prefill.reader.read(key_cache).float()
        value = prefill.reader.read(value_cache).float()
        rows = slice(prefill.request.first_row, prefill.request.first_row + prefill.request.query_count)
        _prefill(output[rows], query[rows], key, value, prefill, scoring)


def _decode(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, decodes: Decodes, scoring: Scoring
) -> torch.Tensor:
    # The heads that share a kv head stand where a prompt's queries would, so its keys are read once.
    if scoring.fused:
        return scaled_dot_product_attention(query, key, value, decodes.visible, scale=scoring.scale)
    per_head = (key.shape[1], -1, 1)
    return _unfused(query, key, value, decodes.visible, decodes.distance, per_head, scoring)


def _prefill(
    output: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    prefill: Prefill,
    scoring: Scoring,
) -> None:
    request = prefill.request
    # From here on: [kv heads, heads of each, tokens, head size].
    output = output.permute(1, 2, 0, 3)
    query = query.permute(1, 2, 0, 3)
    key = key.transpose(0, 1).expand(-1, query.shape[1], -1, -1)
    value = value.transpose(0, 1).expand(-1, query.shape[1], -1, -1)

    unwindowed = scoring.window is None or scoring.window >= max(request.key_count, request.query_count)
    if scoring.fused and unwindowed and (request.first_query == 0 or not request.causal):
        output[:] = scaled_dot_product_attention(
            query, key, value, is_causal=request.causal, scale=scoring.scale
        )
        return

    scores_per_query = len(prefill.keys) * (1 if scoring.fused else query.shape[0] * query.shape[1])
    step = max(1, min(SLICE_QUERIES, SCORE_LIMIT // scores_per_query))
    for start in range(0, request.query_count, step):
        rows = slice(start, start + step)
        queries = range(request.first_query, request.key_count)[rows]
        keys = request.visible_keys(queries, scoring.window)
        columns = slice(keys.start - prefill.keys.start, keys.stop - prefill.keys.start)
        distance = _positions(queries)[:, None] - _positions(keys)
        output[:, :, rows] = _attend_slice(
            query[:, :, rows], key[:, :, columns], value[:, :, columns], distance, request.causal, scoring
        )


def _positions(span: range) -> torch.Tensor:
    return torch.arange(span.start, span.stop, dtype=torch.int32)


def _attend_slice(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    distance: torch.Tensor,
    causal: bool,
    scoring: Scoring,
) -> torch.Tensor:
    visible = distance >= 0 if causal else None
    if scoring.window is not None:
        near = distance.abs() < scoring.window
        visible = near if visible is None else visible & near
    if scoring.fused:
        return scaled_dot_product_attention(query, key, value, visible, scale=scoring.scale)
    per_head = (key.shape[0], -1, 1, 1)
    return _unfused(query, key[:, :1], value[:, :1], visible, distance, per_head, scoring)


def _unfused(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    visible: torch.Tensor | None,
    distance: torch.Tensor,
    per_head: tuple[int, ...],
    scoring: Scoring,
) -> torch.Tensor:
    """Attention step by step. `per_head` lines a [heads] vector up with the scores."""
    scores = (query * scoring.scale) @ key.mT
    if scoring.soft_cap is not None:
        scores.div_(scoring.soft_cap).tanh_().mul_(scoring.soft_cap)
    if scoring.alibi_slopes is not None:
        scores -= scoring.alibi_slopes.view(per_head) * distance.abs()
    if visible is not None:
        scores.masked_fill_(~visible, -torch.inf)
    result = scores.softmax(-1) @ value
    if scoring.sinks is not None:
        # The share of the weight that the sink leaves to the real keys.
        result *= (scores.logsumexp(-1, keepdim=True) - scoring.sinks.view(per_head)).sigmoid()
    return result
