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

from vllm_kiln.cli.parser import parse_arguments
from vllm_kiln.errors import INTERRUPTED, KilnError, UnavailableError
from vllm_kiln.redaction import redact, redact_arguments


def run() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # A cancelled CI job cleans up as Ctrl-C does.
        signal.signal(number, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    sys.exit(main(sys.argv[1:]))


def main(words: Sequence[str]) -> int:
    try:
        redact_arguments(list(words))
        arguments = parse_arguments(words, program_name())
        exit_code: int = importlib.import_module(f"vllm_kiln.cli.{arguments.verb}_verb").run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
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
    from vllm_kiln.engine.client import DISK_REMEDY, ENGINE_ERRORS, explain_engine_error
    from vllm_kiln.progress import new_log_path

    if isinstance(error, ENGINE_ERRORS):
        return explain_engine_error(error)
    if isinstance(error, OSError):
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        return UnavailableError(
            f"{error.filename or 'A file'} cannot be used: {error.strerror or error}.",
            DISK_REMEDY
            if is_full
            else "Check that path and its permissions. KILN_CACHE_DIR moves the tool's cache.",
        )
    log = new_log_path("tool", "crash")
    log.write_text(redact("".join(traceback.format_exception(error))), encoding="utf-8")
    return KilnError(f"vllm-kiln met a fault of its own: {error!r}", f"Please report it, with {log}.")
