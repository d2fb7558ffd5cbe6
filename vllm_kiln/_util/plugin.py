"""What the tool shares with the plugin, so that the host and a container judge a start or a patch alike."""

import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from vllm_kiln._util import paths
from vllm_kiln.errors import BuildError, UsageError

# To the tool the plugin is data, and not an installed package.
sys.path.append(str(paths.PLUGIN))


from vllm_kiln_plugin import (
    model_check,
    model_traits,
    secret_finding,
    secret_logins,
    secret_names,
    serve_flags,
)

__all__ = ["model_check", "model_traits", "secret_finding", "secret_logins", "secret_names", "serve_flags"]
_ONE_CALL = threading.Lock()  # Python's warning filters belong to the whole process.


def call_plugin(module: str, arguments: Sequence[str]) -> Any:
    """What that command would print. It only reads files, so it needs no process of its own."""
    command = import_module(f"vllm_kiln_plugin.{module}")
    try:
        with _ONE_CALL, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python would print some about the code that is read.
            return command.answer(*arguments)
    except command.ERRORS as error:
        if error.exit_code == UsageError.exit_code:
            raise UsageError(str(error)) from None
        raise BuildError(str(error)) from None


def describe_patches(files: Sequence[Path]) -> list[dict[str, Any]]:
    """Read each diff's header. A malformed one is refused here, not minutes into a build."""
    if not files:
        return []
    answer = call_plugin("source_patches.__main__", [str(file) for file in files])
    return list(answer["patches"])


def is_in_range(version: str, wanted: str) -> bool:
    """As a build judges a patch's range. Raises InvalidVersion."""
    from vllm_kiln_plugin.source_patches import ranges  # A rendered context's downloader lacks it.

    return ranges.is_in_range(version, wanted)


@contextmanager
def as_usage_errors() -> Iterator[None]:
    try:
        yield
    except serve_flags.FlagError as error:
        raise UsageError(str(error)) from None


def flag_value(arguments: Sequence[str], flag: str) -> str | None:
    """None if the flag is absent, and empty if it has no value."""
    option = serve_flags.split(arguments).last(flag.removeprefix("--"))
    if not option:
        return None
    return option.value or ""


def is_on(arguments: Sequence[str], flag: str) -> bool:
    return serve_flags.split(arguments).is_on(flag.removeprefix("--"))


def worker_count(arguments: Sequence[str]) -> int:
    """How many workers run on this machine. Each needs a card."""
    command = serve_flags.split(arguments)
    with as_usage_errors():
        command.refuse_joined()
        return command.workers
