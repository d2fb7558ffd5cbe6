"""What the tool shares with the plugin, so that the host and a container judge a start or a patch alike."""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vllm_kiln._util import paths
from vllm_kiln.errors import BuildError, UsageError

# To the tool the plugin is data, and not an installed package.
sys.path.append(str(paths.PLUGIN))


from vllm_kiln_plugin import model_check, serve_flags

__all__ = ["model_check", "serve_flags"]
_RUN = "import runpy, sys; sys.path.insert(0, sys.argv.pop(1)); runpy.run_module(sys.argv.pop(1), run_name='__main__')"


def call_plugin(module: str, arguments: Sequence[str]) -> Any:
    command = [sys.executable, "-B", "-c", _RUN, str(paths.PLUGIN), f"vllm_kiln_plugin.{module}", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        kind = UsageError if result.returncode == UsageError.exit_code else BuildError
        raise kind(result.stderr.strip().removeprefix("error: "))
    return json.loads(result.stdout)


def describe_patches(files: Sequence[Path]) -> list[dict[str, Any]]:
    """Read each diff's header. A malformed one is refused here, not minutes into a build."""
    return list(call_plugin("source_patches", ["describe", *map(str, files)])["patches"]) if files else []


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
