"""The few layer operators that vLLM reaches for on a CPU even with its custom operators off."""

from __future__ import annotations

import functools
import platform
from collections.abc import Callable

import torch
from torch.nn import functional

# From this many rows on, widening a weight to float32 costs less than PyTorch's fallback for 16-bit floats.
WIDEN_FROM_ROWS = 16
# The most elements of a weight that are kept in float32 at once.
WIDEN_LIMIT = 1 << 21
# oneDNN repacks the second factor of a product. Up to this many rows, it is quicker to make that the input.
FEW_ROWS = 32


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if weight.dtype == torch.float32:
        return _float32_linear(x, weight, bias)
    if x.shape[:-1].numel() < WIDEN_FROM_ROWS or has_fast_matmul(weight.dtype):
        return functional.linear(x, weight, bias)
    output = x.new_empty((*x.shape[:-1], len(weight)))
    wide = x.float()
    step = max(1, WIDEN_LIMIT // weight.shape[1])
    for start in range(0, len(weight), step):
        part = slice(start, start + step)
        part_bias = None if bias is None else bias[part].float()
        output[..., part] = _float32_linear(wide, weight[part].float(), part_bias)
    return output


def _float32_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if not (_has_slow_blas() and x.numel() and weight.is_contiguous()):
        return functional.linear(x, weight, bias)
    rows = x.numel() // x.shape[-1]
    product = torch.ops.mkldnn._linear_pointwise.default
    if rows > FEW_ROWS:
        return product(x, weight, bias, "none", [], "")
    if rows == 1:  # For a vector, OpenBLAS repacks nothing.
        output = torch.mv(weight, x.reshape(-1))
    else:
        output = product(weight, x.reshape(rows, -1).contiguous(), None, "none", [], "").T.contiguous()
    if bias is not None:
        output.add_(bias)
    return output.view(*x.shape[:-1], -1)


@functools.cache
def _has_slow_blas() -> bool:
    """OpenBLAS repacks the weight for every product, and so takes up to three times as long as oneDNN."""
    backends = torch.backends
    return (
        platform.machine() == "x86_64" and backends.mkldnn.is_available() and not backends.mkl.is_available()
    )


@functools.cache
def has_fast_matmul(dtype: torch.dtype) -> bool:
    """Whether this CPU multiplies such matrices through BLAS or oneDNN."""
    probe = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}
    if dtype not in probe:
        return True
    return bool(torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, probe[dtype])())


def gated(activation: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[torch.Tensor, torch.Tensor], None]:
    def operator(output: torch.Tensor, x: torch.Tensor) -> None:
        gate, up = x.chunk(2, dim=-1)
        output.copy_(activation(gate) * up)

    return operator


def gelu_tanh(output: torch.Tensor, x: torch.Tensor) -> None:
    output.copy_(functional.gelu(x, approximate="tanh"))


def gelu_sigmoid(output: torch.Tensor, x: torch.Tensor) -> None:
    output.copy_(x * (1.702 * x.float()).sigmoid())
