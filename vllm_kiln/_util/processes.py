"""Run other programs, so that none outlives an interrupted tool."""

import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO

_GRACE_SECONDS = 20


def run_streaming(
    command: Sequence[str],
    on_output: Callable[[str], None],
    *,
    stdin: IO[bytes] | None = None,
    environment: Mapping[str, str] | None = None,
    folder: Path | None = None,
) -> int:
    """Pass each line that `command` prints to `on_output`, and return its exit code."""
    with subprocess.Popen(
        command,
        stdin=stdin or subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
        cwd=folder,
    ) as process:
        assert process.stdout is not None
        try:
            for line in process.stdout:
                on_output(line.decode(errors="replace"))
            return process.wait()
        except BaseException:
            process.terminate()
            try:
                process.communicate(timeout=_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
            raise


def run_captured(
    command: Sequence[str], *, environment: Mapping[str, str] | None = None, folder: Path | None = None
) -> tuple[int, str]:
    lines: list[str] = []
    exit_code = run_streaming(command, lines.append, environment=environment, folder=folder)
    return exit_code, "".join(lines)
