"""Runs beside the server and talks to it. Standard library only; it judges nothing.

The job is JSON in KILN_JOB, continued in KILN_JOB_1 and so on. The result is the last line printed.
"""

import glob
import http.client
import itertools
import json
import os
import re
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

STATE = os.environ.get("KILN_STATE_DIR") or "/tmp/vllm-kiln"
LARGEST_BODY = 4 << 20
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


def send(job: dict[str, Any], path: str, body: Any, seconds: float, method: str = "GET") -> dict[str, Any]:
    headers = {"Content-Type": "application/json"}
    key = job["api_key"] or os.environ.get("VLLM_API_KEY")
    if key:
        headers["Authorization"] = f"Bearer {key}"
    try:
        connection = connect(max(seconds, 0.1))
        started = time.monotonic()
        if body:
            connection.request("POST", path, json.dumps(body), headers)
        else:
            connection.request(method, path, None, headers)
        response = connection.getresponse()
        content = response.read(1)
        first_byte = time.monotonic() - started
        content += response.read(LARGEST_BODY)
        return {
            "status": response.status,
            "body": content.decode(errors="replace"),
            "first_byte": first_byte,
            "last_byte": time.monotonic() - started,
        }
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


def send_all(job: dict[str, Any]) -> list[dict[str, Any]]:
    def send_one(request: dict[str, Any]) -> dict[str, Any]:
        return send(job, request["path"], request["body"], job["seconds"], request.get("method", "GET"))

    with ThreadPoolExecutor(job["at_once"]) as pool:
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


def peak_memory(job: dict[str, Any]) -> list[int]:
    """The most bytes that each other process of the container has had resident."""
    peaks = []
    for path in set(glob.glob("/proc/[0-9]*/status")) - {f"/proc/{os.getpid()}/status"}:
        with suppress(OSError), open(path, "rb") as status:  # The process may have ended.
            peaks += [int(size) * 1024 for size in re.findall(rb"VmHWM:\s*(\d+) kB", status.read())]
    return peaks


def read_job() -> Any:
    further_parts = (os.environ.get(f"KILN_JOB_{number}", "") for number in itertools.count(1))
    return json.loads(os.environ["KILN_JOB"] + "".join(itertools.takewhile(bool, further_parts)))


def open_nodes(pid: int) -> list[str]:
    files = map(os.path.realpath, glob.glob(f"/proc/{pid}/fd/*"))
    return sorted({file for file in files if file.startswith("/dev/")})


if __name__ == "__main__":
    given = read_job()
    actions = {
        "wait": wait_until_healthy,
        "send": send_all,
        "processes": read_processes,
        "read": read_text,
        "memory": peak_memory,
    }
    print("\n" + json.dumps(actions[given["action"]](given)))
