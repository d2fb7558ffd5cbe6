"""Refuses to start a server that should be closed by an API key and would not be."""

from __future__ import annotations

import sys

from .. import api_key
from ..serve_flags import KEY_REQUIRED
from . import StartError, UsageError
from .launch import Launch

_RUST_FRONTEND = "VLLM_USE_RUST_FRONTEND"
_START_HOOK = "vllm_kiln_plugin.startup"


def check(launch: Launch) -> None:
    if launch.command.is_on("headless"):
        return  # A headless server has no API.
    if api_key.is_given(launch.command, launch.environment):
        _require_guard(launch)
    elif launch.environment.get(KEY_REQUIRED) == "1":
        raise UsageError(
            f"this server requires an API key ({KEY_REQUIRED}=1), but {api_key.VARIABLE} is empty or not set. "
            "Give the container a key."
        )


def _require_guard(launch: Launch) -> None:
    """The guard is part of vLLM's Python HTTP server, so no other kind of server may start."""
    command = launch.command
    remedy = "or check the key in a proxy and set none here."
    for option in (*command.configured, *command.options):
        if option.name.startswith("grp") and command.is_on(option.name):
            raise UsageError(f"an API key cannot close vLLM's gRPC server. Leave {option.flag} out, {remedy}")
    frontend = launch.environment.get(_RUST_FRONTEND, "0").strip().lower()
    if frontend == "auto":
        launch.environment[_RUST_FRONTEND] = "0"
        launch.notes.append("An API key is set, so vLLM uses its Python frontend.")
    elif frontend not in ("", "0"):
        raise UsageError(
            f"an API key cannot close every route of vLLM's Rust frontend. Unset {_RUST_FRONTEND}, {remedy}"
        )
    if _START_HOOK not in sys.modules:
        raise StartError(
            "an API key is set, but Python did not run vllm_kiln_plugin.pth, which makes the key close every route. "
            "That file is gone from site-packages. Rebuild the image."
        )
