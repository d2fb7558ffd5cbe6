"""Choosing the next token from [requests, vocabulary] logits."""

from __future__ import annotations

import torch


def greedy(logits: torch.Tensor) -> torch.Tensor:
    return logits.argmax(dim=-1)


def gumbel(logits: torch.Tensor, seeds: torch.Tensor) -> torch.Tensor:
    """Draw from each row's softmax. A row's token depends on its own seed and logits alone."""
    tokens = torch.empty(len(logits), dtype=torch.int64)
    generator = torch.Generator()
    # float32 noise is too coarse to give the rare tokens of a large vocabulary their true chance.
    noise = torch.empty(logits.shape[1], dtype=torch.float64)
    for row, seed in enumerate(seeds.tolist()):
        noise.uniform_(generator=generator.manual_seed(seed))
        tokens[row] = noise.log_().neg_().log_().neg_().add_(logits[row]).argmax()
    return tokens
