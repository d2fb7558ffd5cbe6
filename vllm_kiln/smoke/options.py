"""What the user may choose about a smoke test."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class SmokeOptions:
    model: str = ""  # Empty: the one that the image's device names.
    timeout: float = 600
    keep: bool = False
    vllm_arguments: tuple[str, ...] = ()
    reuse: bool = True
    cards: tuple[int, ...] = ()
