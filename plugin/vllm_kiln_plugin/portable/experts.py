"""A mixture-of-experts layer, once vLLM has chosen each token's experts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional

from .layers import linear

SWIGLU_LIMIT = 7.0


def _gated(activation: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
    def gated(x: torch.Tensor) -> torch.Tensor:
        gate, up = x.chunk(2, dim=-1)
        return activation(gate) * up

    return gated


def _clamped_swiglu(x: torch.Tensor) -> torch.Tensor:
    """gpt-oss's activation, whose two inputs alternate."""
    gate = x[:, ::2].clamp(max=SWIGLU_LIMIT)
    up = x[:, 1::2].clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
    return gate * (1.702 * gate).sigmoid() * (up + 1)


# By vLLM's names.
ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": _gated(functional.silu),
    "gelu": _gated(functional.gelu),
    "gelu_tanh": _gated(lambda gate: functional.gelu(gate, approximate="tanh")),
    "swigluoai": _clamped_swiglu,
    "relu2_no_mul": lambda x: x.relu().square(),
}


@dataclass(frozen=True)
class Projection:
    weight: torch.Tensor  # [experts, outputs, inputs]
    bias: torch.Tensor | None  # [experts, outputs]

    def apply(self, expert: int, x: torch.Tensor) -> torch.Tensor:
        return linear(x, self.weight[expert], None if self.bias is None else self.bias[expert])


def mix(
    x: torch.Tensor,
    up: Projection,
    activation: str,
    down: Projection,
    chosen: torch.Tensor,
    shares: torch.Tensor,
) -> torch.Tensor:
    """Each token's weighted sum of its experts' outputs, in float32. `chosen` and `shares` are [tokens, top k]."""
    by_expert, order = chosen.flatten().sort(stable=True)
    experts, counts = by_expert.unique_consecutive(return_counts=True)
    sizes = counts.tolist()
    rows_of = (order // chosen.shape[1]).split(sizes)
    shares_of = shares.flatten()[order, None].float().split(sizes)
    total = torch.zeros(x.shape, dtype=torch.float32)
    for expert, rows, share in zip(experts.tolist(), rows_of, shares_of, strict=True):
        hidden = ACTIVATIONS[activation](up.apply(expert, x[rows]).float()).to(x.dtype)
        total.index_add_(0, rows, down.apply(expert, hidden) * share)
    return total
