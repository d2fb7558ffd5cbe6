"""Runs beside the server and talks to it. Standard library only; it judges nothing.

The job is JSON in KILN_JOB, and the result is the last line printed.
"""

import glob
import http.client
import json
import os
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

STATE = os.environ.get("KILN_STATE_DIR") or "/tmp/vllm-kiln"
LARGEST_BODY = 1 << 20
LOOPBACK = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "127.0.0.1"}


def read_json(path: str) -> Any:
    with open(path, encoding="utf-8") as stream:
        return json.load(stream)


def connect(seconds: float) -> http.client.HTTPConnection:
    """http.client, unlike urllib, knows nothing of proxy variables."""
    server = read_json(f"{STATE}/server.json")
    host = LOOPBACK.get(server["host"], server["host"])
    connection = http.client.HTTPConnection(host, server["port"], seconds)
    if server.get("uds"):
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(seconds)
        connection.sock.connect(server["uds"])
    else:
        connection.connect()
    if server.get("tls"):
        # The certificate names the public host, and this connection never leaves the container.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        connection.sock = context.wrap_socket(connection.sock)
    return connection


def send(job: dict[str, Any], path: str, body: Any, seconds: float) -> dict[str, Any]:
    headers = {"Content-Type": "application/json"}
    key = job["api_key"] or os.environ.get("VLLM_API_KEY")
    if key:
        headers["Authorization"] = f"Bearer {key}"
    try:
        connection = connect(max(seconds, 0.1))
        if body:
            connection.request("POST", path, json.dumps(body), headers)
        else:
            connection.request("GET", path, None, headers)
        response = connection.getresponse()
        return {"status": response.status, "body": response.read(LARGEST_BODY).decode(errors="replace")}
    except (OSError, ValueError, http.client.HTTPException) as error:
        return {"status": 0, "body": f"{type(error).__name__}: {error}"}


def wait_until_healthy(job: dict[str, Any]) -> dict[str, Any]:
    end = time.monotonic() + job["seconds"]
    while True:
        health = send(job, "/health", None, min(5, end - time.monotonic()))
        if health["status"] == 200:
            return {"health": health, "models": send(job, "/v1/models", None, end - time.monotonic())}
        if time.monotonic() >= end:
            return {"health": health}
        time.sleep(0.25)


def send_together(job: dict[str, Any]) -> list[dict[str, Any]]:
    def send_one(request: dict[str, Any]) -> dict[str, Any]:
        return send(job, request["path"], request["body"], job["seconds"])

    with ThreadPoolExecutor(len(job["requests"])) as pool:
        return list(pool.map(send_one, job["requests"]))


def read_processes(job: dict[str, Any]) -> list[Any]:
    reports = map(read_json, sorted(glob.glob(f"{STATE}/processes/*.json")))
    return [{**report, "open_nodes": open_nodes(report.get("pid"))} for report in reports]


def read_text(job: dict[str, Any]) -> list[str]:
    """The file's text, in a list that is empty if there is no such file."""
    if not os.path.isfile(job["path"]):
        return []
    with open(job["path"], encoding="utf-8") as stream:
        return [stream.read()]


def open_nodes(pid: int) -> list[str]:
    files = map(os.path.realpath, glob.glob(f"/proc/{pid}/fd/*"))
    return sorted({file for file in files if file.startswith("/dev/")})


if __name__ == "__main__":
    given = json.loads(os.environ["KILN_JOB"])
    actions = {
        "wait": wait_until_healthy,
        "send": send_together,
        "processes": read_processes,
        "read": read_text,
    }
    print("\n" + json.dumps(actions[given["action"]](given)))
