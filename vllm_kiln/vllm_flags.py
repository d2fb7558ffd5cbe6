"""Read the few arguments of `vllm serve` that the tool must know about."""

from __future__ import annotations

from collections.abc import Sequence

from vllm_kiln.errors import UsageError


def flag_value(arguments: Sequence[str], *flags: str) -> str | None:
    """Read a flag as vLLM does: the last wins, and `_` is `-`. None if absent, empty if it has no value."""
    found = None
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        flag, equals, value = argument.partition("=")
        if flag.replace("_", "-") in flags:
            found = value if equals else "" if following.startswith("--") else following
    return found


def worker_count(arguments: Sequence[str]) -> int:
    """How many workers run on this machine. Each needs a card."""
    replicas = _size(arguments, "--data-parallel-size-local", "-dpl") or _size(
        arguments, "--data-parallel-size", "-dp"
    )
    tensor = _size(arguments, "--tensor-parallel-size", "-tp")
    return (replicas or 1) * (tensor or 1) * (_size(arguments, "--pipeline-parallel-size", "-pp") or 1)


def _size(arguments: Sequence[str], *flags: str) -> int:
    value = flag_value(arguments, *flags)
    if value is not None and not (value.isdecimal() and len(value) < 5):
        raise UsageError(f"{flags[0]} is {value!r}.", "Give it a number of workers, such as 2.")
    return int(value or 0)
