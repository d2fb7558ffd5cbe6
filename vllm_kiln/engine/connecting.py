"""Find the engine as the `docker` command would, and connect to it."""

import os
import shlex
import socket
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import docker
from docker.context import ContextAPI
from docker.errors import APIError
from docker.transport.unixconn import UnixHTTPAdapter
from docker.utils import kwargs_from_env
from urllib3 import HTTPConnectionPool
from urllib3.connection import HTTPConnection

from vllm_kiln.engine.client import ENGINE_ERRORS, Engine, explain_engine_error
from vllm_kiln.engine.transfers import error_in
from vllm_kiln.errors import UnavailableError, UsageError, last_lines
from vllm_kiln.site.site import Site

_SLOWEST_CALL_SECONDS = 1800
_USUAL_SOCKET = "/var/run/docker.sock"


def connect(site: Site) -> Engine:
    over_ssh = None
    try:
        settings = kwargs_from_env(dict(site.environment))
        if "base_url" not in settings:
            settings = ContextAPI.kwargs_from_context(None, site.environment)
        address = settings.get("base_url", "")
        if other := _other_socket(address, site.environment):
            address = other
            site = replace(site, environment={**site.environment, "DOCKER_HOST": other})
        if address.startswith("ssh://"):
            over_ssh = _OverSsh(address, site.environment)
        api: Any = docker.APIClient(
            "unix:///ssh" if over_ssh else address, "1.24", _SLOWEST_CALL_SECONDS, settings.get("tls", False)
        )
        if over_ssh:
            api.mount("http+docker://", over_ssh)
        # Before the first request, or the web's proxy and CA bundle would take the place of the engine's own.
        api.trust_env = False
        api._raise_for_status = partial(_raise_for_status, api._raise_for_status)
        api._version = api.version(api_version=False)["ApiVersion"]
    except (*ENGINE_ERRORS, OSError) as error:
        if over_ssh:
            raise over_ssh.failure(error) from None
        raise explain_engine_error(error, connecting=True) from None
    engine = Engine(api, site, address)
    engine.sweep()
    return engine


def _raise_for_status(sdks_own: Callable[[Any], None], response: Any) -> None:
    """The SDK expects a `message`, but Podman answers a failed push with an event."""
    try:
        sdks_own(response)
    except KeyError:
        raise APIError("", response, error_in(response.json())) from None


def _other_socket(address: str, environment: Mapping[str, str]) -> str:
    """Podman and rootless Docker do not listen where Docker does."""
    if environment.get("DOCKER_HOST") or not address.endswith(_USUAL_SOCKET) or os.path.exists(_USUAL_SOCKET):
        return ""
    own = environment.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}"
    sockets = (f"{own}/docker.sock", f"{own}/podman/podman.sock", "/run/podman/podman.sock")
    return next((f"unix://{path}" for path in sockets if os.access(path, os.W_OK)), "")


class _OverSsh(UnixHTTPAdapter):
    """Each connection is a run of the user's own `ssh`.

    The SDK's way needs paramiko even for that, whose import would slow every command, and it has no timeouts.
    """

    def __init__(self, address: str, environment: Mapping[str, str]) -> None:
        super().__init__("/ssh")
        parts = urlsplit(address)
        if parts.password or not parts.hostname:
            raise UsageError(
                "DOCKER_HOST must be ssh://[USER@]HOST[:PORT].", "Log in with a key or an agent."
            )
        self._host = f"ssh://{parts.netloc}"
        self._environment = environment
        self._options = [shlex.quote(f"--host=unix://{parts.path}")] if parts.path.strip("/") else []
        self._complaints = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._complaints.close)
        self._pool = HTTPConnectionPool("localhost", maxsize=4)
        self._pool.ConnectionCls = type("OverSsh", (HTTPConnection,), {"_new_conn": self._run_ssh})

    def get_connection(self, url: Any, proxies: Any = None) -> Any:
        return self._pool

    def _run_ssh(self) -> socket.socket:
        command = [
            "ssh",
            "-T",
            "-oConnectTimeout=30",
            "--",
            self._host,
            "docker",
            *self._options,
            "system dial-stdio",
        ]
        ours, theirs = socket.socketpair()
        with theirs:
            # In its own session, so that Ctrl-C leaves it for the clean-up. It ends with its socket.
            process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=self._complaints,
                env=self._environment,
                start_new_session=True,
            )
        threading.Thread(target=process.wait, daemon=True).start()
        return ours

    def failure(self, error: Exception) -> UnavailableError:
        self._complaints.seek(0)
        reason = self._complaints.read().decode(errors="replace") or str(error)
        return UnavailableError(
            f"No Docker engine answers at {self._host}:\n{last_lines(reason, 4)}",
            "`ssh HOST docker version` must work, and ask for no password.",
        )
