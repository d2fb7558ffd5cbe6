"""The paged key-value cache. Keys and values are each [blocks, kv heads, block size, head size]."""

from __future__ import annotations

import functools

import torch


def slots_of(
    block_table: torch.Tensor, requests: torch.Tensor, positions: torch.Tensor, block_size: int
) -> torch.Tensor:
    """The slot (block * block size + offset) of each position of each request."""
    return block_table[requests, positions // block_size].long() * block_size + positions % block_size


def write(
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    slots: torch.Tensor,
) -> None:
    """Store [tokens, kv heads, head size] keys and values. Padding has a negative slot, or none."""
    tokens, places = _places(tuple(slots.tolist()), key.shape[0], key_cache.shape[2])
    if tokens is not None:
        key = key[tokens]
        value = value[tokens]
    key_cache.transpose(1, 2).index_put_(places, key)
    value_cache.transpose(1, 2).index_put_(places, value)


@functools.lru_cache(maxsize=8)  # Every layer of a step passes the same arguments.
def _places(
    slots: tuple[int, ...], count: int, block_size: int
) -> tuple[torch.Tensor | None, tuple[torch.Tensor, ...]]:
    """Which of `count` tokens are stored (None if all are), and their blocks and offsets."""
    given = torch.tensor(slots[:count], dtype=torch.int64)
    tokens = (given >= 0).nonzero().flatten()
    real = given[tokens]
    stored = None if len(tokens) == count else tokens
    return stored, (real // block_size, real % block_size)


class Reader:
    """Copies fixed slots out of any cache laid out like `cache`, so that all layers share one index."""

    def __init__(self, cache: torch.Tensor, slots: torch.Tensor) -> None:
        blocks, heads, block_size, head_size = cache.shape
        if cache.stride(3) != 1 or any(stride % head_size for stride in cache.stride()[:3]):
            raise ValueError(f"A cache with strides {cache.stride()} is not made of whole head vectors.")
        per_block, per_head, per_token = (stride // head_size for stride in cache.stride()[:3])
        token_rows = slots // block_size * per_block + slots % block_size * per_token
        rows = token_rows[:, None, :] + torch.arange(heads)[:, None] * per_head
        last_row = (blocks - 1) * per_block + (heads - 1) * per_head + (block_size - 1) * per_token
        self._rows = rows.flatten()
        self._table_shape = (last_row + 1, head_size)
        self._result_shape = (*rows.shape, head_size)

    def read(self, cache: torch.Tensor) -> torch.Tensor:
        """[requests, kv heads, tokens, head size], for slots of shape [requests, tokens]."""
        # Seen as a table of head vectors, the cache is gathered by one row copy for each.
        table = cache.as_strided(self._table_shape, (self._table_shape[1], 1))
        return table.index_select(0, self._rows).view(self._result_shape)
