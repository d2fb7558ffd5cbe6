"""Rotary position embedding in few PyTorch calls: for one token, a call costs more than its arithmetic."""

from __future__ import annotations

import functools

import torch


def rotate(x: torch.Tensor, cosines: torch.Tensor, sines: torch.Tensor) -> torch.Tensor:
    """Turn each element of a head's first half with the same one of its second."""
    halves = x.view(cosines.shape[0], -1, 2, cosines.shape[3])
    return (halves * cosines).addcmul_(halves.flip(2), sines).view(x.shape)


@functools.lru_cache(maxsize=4)  # Every layer of a step passes the same arguments.
def turns(table: torch.Tensor, positions: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
    """What `rotate` needs, from a table with a row of cosines, then sines, for each position."""
    cosines, sines = table[torch.tensor(positions)].view(len(positions), 1, 2, -1).chunk(2, dim=2)
    return cosines, torch.cat((-sines, sines), dim=2)
