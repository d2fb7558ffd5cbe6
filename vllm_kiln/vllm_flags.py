"""What the tool asks about the arguments of `vllm serve`. The parser is the plugin's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from vllm_kiln.errors import UsageError
from vllm_kiln.plugin_code import serve_flags


@contextmanager
def as_usage_errors() -> Iterator[None]:
    try:
        yield
    except serve_flags.FlagError as error:
        raise UsageError(str(error)) from None


def flag_value(arguments: Sequence[str], flag: str) -> str | None:
    """None if the flag is absent, and empty if it has no value."""
    option = serve_flags.split(arguments).last(flag.removeprefix("--"))
    return (option.value or "") if option else None


def is_on(arguments: Sequence[str], flag: str) -> bool:
    return serve_flags.split(arguments).is_on(flag.removeprefix("--"))


def worker_count(arguments: Sequence[str]) -> int:
    """How many workers run on this machine. Each needs a card."""
    command = serve_flags.split(arguments)
    with as_usage_errors():
        command.refuse_joined()
        return command.workers
