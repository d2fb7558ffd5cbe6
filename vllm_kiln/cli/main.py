"""Run one verb, and turn whatever goes wrong into a message and an exit code."""

from __future__ import annotations

import errno
import importlib
import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from vllm_kiln.cli.parser import parse_arguments
from vllm_kiln.errors import INTERRUPTED, KilnError, UnavailableError
from vllm_kiln.leftovers import sweep_paths
from vllm_kiln.paths import cache_root
from vllm_kiln.redaction import redact, redact_arguments


def run() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, _interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # `nohup` keeps its meaning.
        signal.signal(signal.SIGHUP, _interrupt)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    sys.exit(main(sys.argv[1:]))


def _interrupt(*_: object) -> None:
    """A cancelled CI job or a closed terminal cleans up as Ctrl-C does. They signal twice, which must not stop that."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    raise KeyboardInterrupt


def main(words: Sequence[str]) -> int:
    try:
        redact_arguments(list(words))
        arguments = parse_arguments(words, program_name())
        sweep_paths()
        exit_code: int = importlib.import_module(f"vllm_kiln.cli.{arguments.verb}_verb").run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        with suppress(OSError):  # The terminal may be gone.
            print("Interrupted. Finished layers and downloads are kept for the next run.", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        return print_error(explained(error))
    return exit_code


def program_name() -> str:
    return os.environ.get("KILN_COMMAND", "vllm-kiln")


def print_error(error: KilnError) -> int:
    print(f"error: {redact(str(error))}", file=sys.stderr)
    return error.exit_code


def explained(error: Exception) -> KilnError:
    if isinstance(error, KilnError):
        return error
    from vllm_kiln.engine.client import ENGINE_ERRORS, explain_engine_error
    from vllm_kiln.progress import new_log_path

    if isinstance(error, ENGINE_ERRORS):
        return explain_engine_error(error)
    if isinstance(error, OSError):
        return _file_error(error)
    log = new_log_path("tool", "crash")
    log.write_text(redact("".join(traceback.format_exception(error))), encoding="utf-8")
    return KilnError(f"vllm-kiln met a fault of its own: {error!r}", f"Please report it, with {log}.")


def _file_error(error: OSError) -> KilnError:
    problem = f"{error.filename or 'A file'} cannot be used: {error.strerror or error}."
    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
        return UnavailableError(
            problem, "Check that path and its permissions. KILN_CACHE_DIR moves the tool's cache."
        )
    # Only temporary files have no name, and the large ones are in the cache.
    cache = cache_root()
    path = Path(error.filename or cache).absolute()
    disk = next(folder for folder in (path, *path.parents) if os.path.ismount(folder))
    other = "move the tool's cache with KILN_CACHE_DIR" if path.is_relative_to(cache) else "write to another"
    return UnavailableError(problem, f"The disk mounted at {disk} is full. Free space there, or {other}.")
