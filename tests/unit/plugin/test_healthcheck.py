import json
import ssl
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import TCPServer, UnixStreamServer
from threading import Thread

import pytest
import trustme

from vllm_kiln_plugin import healthcheck


@contextmanager
def serving(status, uds=None, tls=False):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(status if self.path == "/health" else 404)
            self.end_headers()

    with UnixStreamServer(uds, Handler) if uds else TCPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            trustme.CA().issue_cert("example.test").configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        port = 8000 if uds else server.server_address[1]
        yield {"format": 1, "host": "0.0.0.0", "port": port, "tls": tls, "uds": uds}
        server.shutdown()


@pytest.fixture
def problem(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_STATE_DIR", str(tmp_path))

    def ask(server):
        (tmp_path / "server.json").write_text(json.dumps(server))
        return healthcheck.problem()

    return ask


@pytest.mark.parametrize("options", [{}, {"tls": True}, {"uds": "server.sock"}])
def test_a_healthy_server_is_reached_past_any_proxy(problem, tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    with serving(502) as proxy, serving(200, **options) as server:
        for name, value in (
            ("no", ""),
            *((n, f"http://127.0.0.1:{proxy['port']}") for n in ("http", "https")),
        ):
            monkeypatch.setenv(f"{name}_proxy", value)
            monkeypatch.setenv(f"{name}_proxy".upper(), value)
        assert problem(server) is None


def test_a_server_on_every_ipv6_address_is_reached_over_ipv4(problem):
    with serving(200) as server:
        assert problem(server | {"host": "::"}) is None


def test_an_unhealthy_or_stopped_server_fails(problem, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(503, uds="server.sock") as server:
        assert "503" in problem(server)
    assert "no answer" in problem(server)


def test_missing_or_damaged_state_fails(problem):
    assert "cannot read" in healthcheck.problem()
    assert "cannot read" in problem([])
    assert "format" in problem({"format": 2})
