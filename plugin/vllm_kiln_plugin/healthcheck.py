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
from contextlib import closing, suppress
from typing import Any

from .manifest import state_folder

TIMEOUT_SECONDS = 5
# A server on :: usually answers on IPv4 too, and a container often has no IPv6 address, not even ::1.
_LOOPBACK = {"": ["127.0.0.1"], "0.0.0.0": ["127.0.0.1"], "::": ["127.0.0.1", "::1"]}


def _status(server: dict[str, Any]) -> int:
    *first, last = _LOOPBACK.get(server["host"], [server["host"]])
    for host in first:
        with suppress(ConnectionRefusedError):
            return _ask(server, host)
    return _ask(server, last)


def _ask(server: dict[str, Any], host: str) -> int:
    with closing(http.client.HTTPConnection(host, server["port"], TIMEOUT_SECONDS)) as connection:
        if server["uds"]:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(TIMEOUT_SECONDS)
            connection.sock.connect(server["uds"])
        else:
            connection.connect()
        if server["tls"]:
            # The certificate names the public host, not this container, and the request contains no secret.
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
