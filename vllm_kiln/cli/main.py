"""Run one command, and turn whatever goes wrong into a message and an exit code."""

import gc
import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress

from vllm_kiln._util.cache import find_cache
from vllm_kiln._util.masking import redact, redact_arguments
from vllm_kiln.cli.parser import parse_arguments
from vllm_kiln.errors import INTERRUPTED, KilnError


def run() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, _interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # `nohup` keeps its meaning.
        signal.signal(signal.SIGHUP, _interrupt)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    exit_code = main(sys.argv[1:])
    gc.freeze()  # Python's last collection would take a fifth of a short command's time, to free what exit frees.
    sys.exit(exit_code)


def _interrupt(*_: object) -> None:
    """A cancelled CI job or a closed terminal cleans up as Ctrl-C does. A second signal must not stop that."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    raise KeyboardInterrupt


def main(words: Sequence[str]) -> int:
    try:
        redact_arguments(list(words))
        program = os.environ.get("KILN_COMMAND", "vllm-kiln")
        flags = vars(parse_arguments(words, program))
        from vllm_kiln.cli.commands import Commands  # Only now, so that --help is instant.

        return Commands(program, flags.pop("images") + flags.pop("more_images", [])).run(flags)
    except KeyboardInterrupt:
        with suppress(OSError):  # The terminal may be gone.
            print("Interrupted. Finished layers and downloads are kept for the next run.", file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as cause:
        error = cause if isinstance(cause, KilnError) else _own_fault(cause)
        print(f"error: {redact(str(error))}", file=sys.stderr)
        return error.exit_code


def _own_fault(error: Exception) -> KilnError:
    log = find_cache(os.environ).new_log("tool", "crash")
    log.write("".join(traceback.format_exception(error)))
    return KilnError(f"vllm-kiln met a fault of its own: {error!r}", f"Please report it, with {log.path}.")
