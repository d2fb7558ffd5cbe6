"""Debian's real registry on loopback, and a relay in front of it that watches and injects faults."""

import base64
import http.client
import json
import socket
import subprocess
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import bcrypt
import trustme

from support.ports import free_port

USER, PASSWORD = "releaser", "registry-Pa55 word"
LOGIN = ("--username", USER, "--password-stdin")
BASIC = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()


def run(*words, expect=0, **options):
    """Another maker's program."""
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert result.returncode == expect, result.stdout + result.stderr
    return result.stdout


class Registry:
    def __init__(self, folder, secure=False, wants_certificate=False):
        self.port = free_port()
        self.folder, self.host = folder, f"127.0.0.1:{self.port}"
        config = {
            "version": "0.1",
            "log": {"level": "error", "accesslog": {"disabled": True}},
            "storage": {"filesystem": {"rootdirectory": str(folder / "data")}, "delete": {"enabled": True}},
            "http": {"addr": self.host, "secret": "stable across restarts"},
        }
        if secure:
            authority = trustme.CA()
            authority.cert_pem.write_to_path(folder / "ca.pem")
            authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "tls.pem")
            (folder / "users").write_text(
                f"{USER}:{bcrypt.hashpw(PASSWORD.encode(), bcrypt.gensalt(4)).decode()}\n"
            )
            config["http"]["tls"] = dict.fromkeys(("certificate", "key"), str(folder / "tls.pem"))
            config["auth"] = {"htpasswd": {"realm": "test", "path": str(folder / "users")}}
            if wants_certificate:
                config["http"]["tls"]["clientcas"] = [str(folder / "ca.pem")]
                client = authority.issue_cert("releaser.example")
                client.cert_chain_pems[0].write_to_path(folder / "client.cert")
                client.private_key_pem.write_to_path(folder / "client.key")
        (folder / "config.yml").write_text(json.dumps(config))
        self.command = ["docker-registry", "serve", folder / "config.yml"]

    def __enter__(self):
        with (self.folder / "log").open("a") as log:
            self._process = subprocess.Popen(self.command, stderr=log)
        while self._process.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return self
            time.sleep(0.05)
        raise AssertionError((self.folder / "log").read_text())

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def new_repository(self):
        return f"{self.host}/team/{uuid.uuid4().hex[:8]}"

    def blob_file(self, digest):
        return self.folder / f"data/docker/registry/v2/blobs/sha256/{digest[7:9]}/{digest[7:]}/data"


class CraneRegistry(Registry):
    """go-containerregistry's, which shares no code with Debian's."""

    def __init__(self, folder):
        super().__init__(folder)
        self.command = ["crane", "registry", "serve", "--address", self.host]


def tags_of(repository):
    """Each tag's digest, as oras sees them."""
    listed = subprocess.run(
        ["oras", "repo", "tags", "--plain-http", repository], capture_output=True, text=True
    )
    assert listed.returncode == 0 or "not known" in listed.stderr, listed.stderr
    names = (tag for tag in listed.stdout.split() if not tag.startswith("sha256-"))
    return {tag: run("oras", "resolve", "--plain-http", f"{repository}:{tag}").strip() for tag in names}


def releases_of(repository):
    return {tag: digest for tag, digest in tags_of(repository).items() if "candidate" not in tag}


class _Relay(BaseHTTPRequestHandler):
    default_request_version = "HTTP/1.0"  # So that a client that tries TLS first can tell what answered.
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        chunks = []
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            chunks.append(chunk)
        return b"".join(chunks)

    def forward(self):
        headers = {name: value for name, value in self.headers.items() if name != "Transfer-Encoding"}
        connection = http.client.HTTPConnection("127.0.0.1", self.server.registry.port)
        connection.request(self.command, self.path, self.body, headers)
        answer = connection.getresponse()
        return answer.status, dict(answer.getheaders()), answer.read()

    def do_GET(self):
        self.body = self._body()
        self.server.requests.append((self.command, self.path, len(self.body)))
        status, headers, body = self.server.intercept(self) or self.forward()
        self.send_response(status)
        if not isinstance(body, bytes):
            return self._stream(headers, body)
        length = headers.get("Content-Length", 0) if self.command == "HEAD" else len(body)
        for name, value in {**headers, "Content-Length": length}.items():
            if name != "Transfer-Encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)
        return None

    def _stream(self, headers, pieces):
        for name, value in {**headers, "Connection": "close"}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.writelines(pieces)

    do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def relay_to(registry):
    """Set `intercept` to a function of the request. What it returns, (status, headers, body), is the answer."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Relay)
    server.registry, server.requests, server.intercept = registry, [], lambda request: None
    server.handle_error = lambda *_: None  # Clients try TLS first, and some are killed.
    server.host = f"127.0.0.1:{server.server_port}"
    server.via = lambda name: name.replace(registry.host, server.host)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def error_answer(status, code, message, **more):
    return (
        status,
        {"Content-Type": "application/json"},
        json.dumps({"errors": [{"code": code, "message": message, **more}]}).encode(),
    )


def key_pair(folder):
    folder.mkdir(exist_ok=True)
    run("cosign", "generate-key-pair", cwd=folder, stdin=subprocess.DEVNULL)
    return folder / "cosign.key", folder / "cosign.pub"
