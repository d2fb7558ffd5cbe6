"""Publishing Python functions under `torch.ops`, where vLLM looks for its native operators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import torch


def register(namespace: str, operators: Mapping[str, Callable[..., object]]) -> None:
    """Define each schema in `torch.ops.<namespace>`, with its function as the implementation."""
    library = _library(namespace)
    for schema, function in operators.items():
        # Not the CPU key, which an operator with no tensor argument never reaches.
        library.impl(library.define(schema), function, "CompositeExplicitAutograd")


@functools.cache  # torch removes a library's operators when it is garbage-collected.
def _library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "FRAGMENT")
