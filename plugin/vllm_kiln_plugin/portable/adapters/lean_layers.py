"""Shorter ways through the commonest case of two layers of vLLM. Every other case stays with vLLM."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from ...import_hooks import when_imported
from .. import rotary


def install() -> None:
    when_imported("vllm.model_executor.layers.layernorm", lambda module: _shorten_norm(module.RMSNorm))
    when_imported(
        "vllm.model_executor.layers.rotary_embedding.base",
        lambda module: _shorten_rotation(module.RotaryEmbedding),
    )


def _replace(kind: Any, forward: Any) -> None:
    """A release that gives the layer other arguments only loses the shorter way."""
    ours = list(inspect.signature(forward).parameters)[1:]
    theirs = list(inspect.signature(kind.forward_native).parameters)[1:]
    if ours == theirs:
        kind.forward_native = forward


def _shorten_norm(kind: Any) -> None:
    usual = kind.forward_native

    def forward_native(layer: Any, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        weight = layer.weight
        # In 16 bits, vLLM rounds at other points than PyTorch does.
        if not (x.dtype is weight.dtype is torch.float32 and layer.has_weight):
            return usual(layer, x, residual)
        if layer.variance_size_override or (residual is not None and residual.dtype is not x.dtype):
            return usual(layer, x, residual)
        if residual is None:
            return torch.rms_norm(x, weight.shape, weight, layer.variance_epsilon)
        x = x + residual
        return torch.rms_norm(x, weight.shape, weight, layer.variance_epsilon), x

    _replace(kind, forward_native)


def _shorten_rotation(kind: Any) -> None:
    usual = kind.forward_native

    def forward_native(
        layer: Any, positions: torch.Tensor, query: torch.Tensor, key: torch.Tensor | None = None
    ) -> Any:
        table = layer.cos_sin_cache
        turns_whole_heads = layer.is_neox_style and layer.rotary_dim == layer.head_size
        if key is None or not turns_whole_heads:
            return usual(layer, positions, query, key)
        has_one_dtype = table.dtype is query.dtype is key.dtype
        if not (has_one_dtype and positions.ndim == 1 and query.numel()):
            return usual(layer, positions, query, key)
        turns = rotary.turns(table, tuple(positions.tolist()))
        return rotary.rotate(query, *turns), rotary.rotate(key, *turns)

    _replace(kind, forward_native)
