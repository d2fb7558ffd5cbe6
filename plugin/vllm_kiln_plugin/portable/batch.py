"""Splitting one engine step into attention calls. The split is made once and shared by the layers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch

from .cache import Reader, slots_of

# The most key elements that one call gathers for decoding requests, unless a single request has more.
GATHER_LIMIT = 1 << 22
# Padding a request by this many tokens costs about as much as a call of its own.
FREE_PADDING = 256


@dataclass(frozen=True)
class Request:
    """Its queries are the last `query_count` of its `key_count` tokens, except in cross-attention."""

    index: int
    first_row: int
    query_count: int
    key_count: int
    causal: bool

    @property
    def first_query(self) -> int:
        return self.key_count - self.query_count

    def visible_keys(self, queries: range, window: int | None) -> range:
        """The positions that at least one of these query positions attends to."""
        reach = self.key_count + self.query_count if window is None else window - 1
        stop = queries.stop if self.causal else queries.stop + reach
        return range(max(0, queries.start - reach), min(self.key_count, stop))


@dataclass(frozen=True)
class Decodes:
    """Requests with one query each, their keys padded on the left to the same length."""

    rows: torch.Tensor  # ascending
    reader: Reader
    distance: torch.Tensor  # [keys]: from the query back to each key
    visible: torch.Tensor | None  # [requests, 1, 1, keys]; None when there is no padding


@dataclass(frozen=True)
class Prefill:
    request: Request
    keys: range
    reader: Reader


@dataclass(frozen=True)
class BatchLayout:
    decodes: list[Decodes]
    prefills: list[Prefill]


class Batch:
    """The requests of one step, in the terms that every vLLM generation can supply."""

    def __init__(
        self,
        query_starts: Sequence[int],
        key_counts: Sequence[int],
        causal: Sequence[bool],
        block_table: torch.Tensor,
    ) -> None:
        self._requests = [
            Request(index, start, stop - start, key_counts[index], causal[index])
            for index, (start, stop) in enumerate(pairwise(query_starts))
            if stop > start and key_counts[index] > 0
        ]
        self._block_table = block_table
        self._plans: dict[object, BatchLayout] = {}

    def plan(self, cache: torch.Tensor, window: int | None) -> BatchLayout:
        layout = (cache.shape, cache.stride(), window)
        if layout not in self._plans:
            self._plans[layout] = self._make_plan(cache, window)
        return self._plans[layout]

    def _make_plan(self, cache: torch.Tensor, window: int | None) -> BatchLayout:
        spans = {
            request: request.visible_keys(range(request.first_query, request.key_count), window)
            for request in self._requests
        }
        decoding = {request: keys for request, keys in spans.items() if request.query_count == 1}
        token_limit = GATHER_LIMIT // (cache.shape[1] * cache.shape[3])
        return BatchLayout(
            [self._decodes(group, cache) for group in _group_by_length(decoding, token_limit)],
            [self._prefill(request, spans[request], cache) for request in spans if request not in decoding],
        )

    def _decodes(self, group: dict[Request, range], cache: torch.Tensor) -> Decodes:
        columns = sorted(
            (request.index, request.first_row, keys[0], keys[-1]) for request, keys in group.items()
        )
        indices, rows, first, last = torch.tensor(columns).T[..., None]
        distance = torch.arange(max(map(len, group.values()))).flip(0)
        positions = last - distance
        visible = positions >= first
        # Padding repeats a real key: a stale slot may hold NaN, which would survive the mask.
        slots = slots_of(self._block_table, indices, positions.maximum(first), cache.shape[2])
        mask = None if visible.all() else visible[:, None, None, :]
        return Decodes(rows.flatten(), Reader(cache, slots), distance, mask)

    def _prefill(self, request: Request, keys: range, cache: torch.Tensor) -> Prefill:
        positions = torch.arange(keys.start, keys.stop)[None]
        slots = slots_of(self._block_table, torch.tensor([[request.index]]), positions, cache.shape[2])
        return Prefill(request, keys, Reader(cache, slots))


def _group_by_length(spans: dict[Request, range], token_limit: int) -> Iterator[dict[Request, range]]:
    """As few groups as memory allows, but a long request does not pad out many short ones."""
    group: dict[Request, range] = {}
    longest = 0
    for request, keys in sorted(spans.items(), key=lambda item: -len(item[1])):
        too_big = (len(group) + 1) * longest > token_limit
        too_short = longest - len(keys) > max(FREE_PADDING, len(keys))
        if group and (too_big or too_short):
            yield group
            group = {}
        if not group:
            longest = len(keys)
        group[request] = keys
    if group:
        yield group
