"""vLLM's own app, made from a real command line. It has no engine, so an open route may answer 500."""

import importlib
import re
import subprocess
import sys

import pytest
from fastapi import WebSocket
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect
from vllm import __version_tuple__ as release


def first_of(name, *modules):
    for module in modules:
        try:
            return getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError):
            continue
    raise LookupError(name)


build_app = first_of("build_app", "vllm.entrypoints.launchers.app", "vllm.entrypoints.openai.api_server")
make_arg_parser = first_of(
    "make_arg_parser", "vllm.entrypoints.launchers.cli_args", "vllm.entrypoints.openai.cli_args"
)
Parser = first_of("FlexibleArgumentParser", "vllm.utils.argparse_utils", "vllm.utils")
PARSER = make_arg_parser(Parser())


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def client_of(*words):
    app = build_app(PARSER.parse_args(list(words)))

    @app.get("/added")
    @app.options("/added")
    def added():
        return "added"

    @app.websocket("/socket")
    async def socket(websocket: WebSocket):
        await websocket.accept()
        await websocket.send_text("hello")
        await websocket.close()

    return TestClient(app, raise_server_exceptions=False)


@pytest.fixture(autouse=True)
def no_variable(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


@pytest.fixture
def closed():
    return client_of("--api-key", "sesame")


def test_without_a_key_nothing_is_closed():
    assert client_of().get("/added").status_code == 200


def test_only_health_and_metrics_stay_open(closed):
    paths = closed.get("/openapi.json", headers=bearer("sesame")).json()["paths"]
    assert "/tokenize" in paths
    answering = {
        path
        for path in (*paths, "/docs", "/redoc", "/openapi.json", "/metrics", "/absent")
        for method in ("GET", "POST", "OPTIONS")
        if closed.request(method, re.sub(r"\{.*?\}", "x", path)).status_code != 401
    }
    assert answering - {"/ping"} == {"/health", "/metrics"}


def test_metrics_need_no_key(closed):
    assert closed.get("/metrics").status_code == 200


@pytest.mark.parametrize(
    "path", ["//version", "/health/%2e%2e/version", "/metrics/x", "/healthy", "/x/health"]
)
def test_other_spellings_are_closed(closed, path):
    assert closed.get(f"http://testserver{path}").status_code == 401


@pytest.mark.parametrize("header", ["Bearer wrong", "Bearer ", "Bearer sesame2", "Basic sesame", "sesame"])
def test_a_wrong_key_is_refused(closed, header):
    assert closed.get("/version", headers={"Authorization": header}).status_code == 401


def test_the_variable_closes_it_too(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    client = client_of()
    assert client.get("/added").status_code == 401
    assert client.get("/added", headers=bearer("sesame")).status_code == 200


def test_an_empty_flag_does_not_undo_the_variable(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    assert client_of("--api-key", "").get("/added").status_code == 401


def test_with_a_flag_and_the_variable_the_key_is_the_one_that_vllm_accepts(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "variable")
    client = client_of("--api-key", "flag")
    accepted, refused = ("variable", "flag") if release < (0, 7) else ("flag", "variable")
    assert client.get("/v1/absent", headers=bearer(accepted)).status_code == 404
    assert client.get("/added", headers=bearer(refused)).status_code == 401


if release >= (0, 11):

    @pytest.mark.parametrize(("key", "status"), [("first", 200), ("second", 200), ("third", 401)])
    def test_each_of_several_keys_opens_it(key, status):
        client = client_of("--api-key", "first", "second")
        assert client.get("/added", headers=bearer(key)).status_code == status


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_a_root_path_changes_nothing(prefix):
    client = client_of("--api-key", "sesame", "--root-path", "/llm")
    assert client.post(f"{prefix}/v1/completions").status_code == 401
    assert client.get(f"{prefix}/version").status_code == 401
    assert client.get(f"{prefix}/health").status_code != 401


def test_a_websocket_needs_the_key(closed):
    with pytest.raises(WebSocketDisconnect), closed.websocket_connect("/socket"):
        pass


# With a key, vLLM's own check in 0.11 raises at any websocket.
if release[:2] != (0, 11):

    def test_the_key_opens_a_websocket(closed):
        with closed.websocket_connect("/socket", headers=bearer("sesame")) as socket:
            assert socket.receive_text() == "hello"


def test_a_preflight_is_answered_and_runs_no_route(closed):
    headers = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}
    answer = closed.options("/added", headers=headers)
    assert answer.headers["access-control-allow-origin"] == "*"
    assert answer.text == "OK"


UNKNOWN_SERVER = """
import fastapi, uvicorn
def {function}():
    uvicorn.Config(fastapi.FastAPI())
{function}()
"""


@pytest.mark.parametrize(
    ("function", "words", "code"),
    [("serve_http", ["--api-key", "sesame"], 1), ("serve_http", [], 0), ("kv_bootstrap", ["--api-key=k"], 0)],
)
def test_an_api_server_that_the_key_cannot_close_does_not_listen(function, words, code):
    command = [sys.executable, "-c", UNKNOWN_SERVER.format(function=function), *words]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == code, result.stderr
    assert ("the key cannot close" in result.stderr) == bool(code)
