"""The image's HEALTHCHECK: ask the server that the entrypoint started for /health.

`http.client` knows nothing of proxy variables, so the request always goes straight to the server.
"""

from __future__ import annotations

import http.client
import json
import os
import socket
import ssl
import sys
from collections.abc import Mapping
from contextlib import closing
from typing import Any

TIMEOUT_SECONDS = 5
_LOOPBACK = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


def state_folder(environment: Mapping[str, str]) -> str:
    return environment.get("KILN_STATE_DIR") or "/tmp/vllm-kiln"


def _status(server: dict[str, Any]) -> int:
    host = _LOOPBACK.get(server["host"], server["host"])
    with closing(http.client.HTTPConnection(host, server["port"], TIMEOUT_SECONDS)) as connection:
        if server["uds"]:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(TIMEOUT_SECONDS)
            connection.sock.connect(server["uds"])
        else:
            connection.connect()
        if server["tls"]:
            # The certificate names the public host, not this container, and the request holds no secret.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
            connection.sock = context.wrap_socket(connection.sock)
        connection.request("GET", "/health")
        return connection.getresponse().status


def problem() -> str | None:
    """Why the server is not healthy, if it is not."""
    path = os.path.join(state_folder(os.environ), "server.json")
    try:
        with open(path, encoding="utf-8") as file:
            server = json.load(file)
        if server["format"] != 1:
            return f"{path} is not in format 1"
        address = server["uds"] or f"{server['host']}:{server['port']}"
    except (OSError, ValueError, LookupError, TypeError) as error:
        return f"cannot read {path}, which the image's entrypoint writes: {error}"
    try:
        status = _status(server)
    except (OSError, http.client.HTTPException) as error:
        return f"no answer from {address}: {error}"
    return None if status == 200 else f"/health at {address} answered {status}"


if __name__ == "__main__":
    sys.exit(problem())
