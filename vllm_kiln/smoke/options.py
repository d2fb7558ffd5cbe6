"""What the user may choose about a smoke test."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class SmokeOptions:
    model: str = ""  # Empty: the one that the image's device names.
    timeout: float = 600
    keep: bool = False
    vllm_arguments: tuple[str, ...] = ()
    reuse: bool = True


def flag_value(arguments: Sequence[str], *flags: str) -> str | None:
    """Read a flag as vLLM does: the last wins, and `_` is `-`. None if absent, empty if it has no value."""
    found = None
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        flag, equals, value = argument.partition("=")
        if flag.replace("_", "-") in flags:
            found = value if equals else "" if following.startswith("--") else following
    return found
