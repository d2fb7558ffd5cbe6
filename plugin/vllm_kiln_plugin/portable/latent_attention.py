"""The decoding step of multi-head latent attention (MLA), in which all heads read one vector for each token."""

from __future__ import annotations

import torch

from .batch import Batch


def decode(
    output: torch.Tensor,
    query: torch.Tensor,
    cache: torch.Tensor,
    scale: float,
    block_table: torch.Tensor,
    lengths: torch.Tensor,
) -> None:
    """Fill `output`, [requests, heads, latent size], from a cache of [blocks, block size, latent + rotary size].

    A cached vector is the key, and its latent part is also the value.
    """
    count = len(lengths)
    cache = cache[:, None]
    batch = Batch(range(count + 1), lengths.tolist(), [True] * count, block_table)
    for decodes in batch.plan(cache, None).decodes:
        key = decodes.reader.read(cache).float()
        scores = (query[decodes.rows, None].float() * scale) @ key.mT
        if decodes.visible is not None:
            scores.masked_fill_(~decodes.visible, -torch.inf)
        output[decodes.rows] = (scores.softmax(-1) @ key[..., : output.shape[-1]])[:, 0].to(output.dtype)
