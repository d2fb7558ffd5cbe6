"""The few layer operators that vLLM reaches for on a CPU even with its custom operators off."""

from __future__ import annotations

import torch
from torch.nn import functional


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    # On CPUs with AMX, vLLM has widened the bias to float32.
    return functional.linear(x, weight, None if bias is None else bias.to(x.dtype))


def gelu_tanh(output: torch.Tensor, x: torch.Tensor) -> None:
    output.copy_(functional.gelu(x, approximate="tanh"))


def gelu_sigmoid(output: torch.Tensor, x: torch.Tensor) -> None:
    torch.mul(x, (1.702 * x).sigmoid(), out=output)
