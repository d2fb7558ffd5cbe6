"""The folder in which a running server describes itself, for the health check and the smoke test."""

from __future__ import annotations

import fcntl
import json
import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ..manifest import state_folder
from ..secret_finding import mask_arguments
from ..serve_flags import Command
from . import StartError


def start(command: Command, environment: Mapping[str, str]) -> dict[str, str]:
    """Replace the last run's state. Returns the variables that make the server's processes report."""
    server = {
        "format": 1,
        "host": command.value("host") or "0.0.0.0",
        "port": command.number("port", 8000),
        "tls": command.has("ssl-certfile"),
        "uds": command.value("uds"),
        "arguments": mask_arguments(command.words()),
    }
    folder = Path(state_folder(environment)).absolute()
    try:
        folder = _claim(folder)
        (folder / "processes").mkdir(exist_ok=True)
        # Only our own files go: KILN_STATE_DIR may name a folder that contains the user's too.
        for stale in (folder / "processes").glob("[0-9]*.json*"):
            stale.unlink()
        partial = folder / "server.json.part"
        partial.write_text(json.dumps(server))
        partial.replace(folder / "server.json")
    except OSError as error:
        raise StartError(
            f"cannot write to {folder}: {error.strerror}. "
            "Add --tmpfs /tmp to docker run, or set KILN_STATE_DIR to a writable folder."
        ) from error
    return {"KILN_STATE_DIR": str(folder), "KILN_SERVER_PID": str(os.getpid())}


def _claim(folder: Path) -> Path:
    """A second server, started by hand in the same container, leaves the first one's state alone."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    os.set_inheritable(lock, True)  # The lock must last through the exec of vLLM.
    with suppress(OSError):  # Some file systems have no locks.
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return Path(tempfile.mkdtemp(dir=folder))
    return folder
