"""Ends a server that must not go on, from any of its processes.

Every Python start in an image loads this file, so it imports only what the interpreter has already loaded.
"""

from __future__ import annotations

import os
import sys

from .errors import PatchError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


def stop(problem: str) -> NoReturn:
    """End the process. vLLM logs a plugin's exception and carries on, so an ordinary one would not."""
    end_server(
        f"{problem.rstrip('.')}. Stopping, so that vLLM does not run unpatched. "
        "Correct the cause, or take the patch out of the device, and rebuild the image."
    )


def end_server(cause: str) -> NoReturn:
    """The container then ends with our exit code and `cause`, whichever of its processes this is."""
    from .. import last_words

    message = f"vllm-kiln: {cause}"
    if not os.environ.get("KILN_SERVER_PID"):
        raise SystemExit(message)
    try:
        last_words.leave(PatchError.exit_code, cause)
        print(message, file=sys.stderr, flush=True)
        rewrite_report()
        if multiprocessing := sys.modules.get("multiprocessing"):
            for child in multiprocessing.active_children():
                child.terminate()
    finally:
        # A thread or a bare `except` would swallow SystemExit.
        os._exit(PatchError.exit_code)


def rewrite_report() -> None:
    """Bring this process's report up to date. Only a server's processes have loaded the module that writes it."""
    if report := sys.modules.get("vllm_kiln_plugin.process_report"):
        report.rewrite()
