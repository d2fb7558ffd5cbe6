"""A Python index on loopback, which shows uv the candidates and their metadata, and nothing else.

uv sees every release as one wheel, and never gets a file. So it runs no package's code and needs no login, and the
tool knows each requirement that uv has seen without reading uv's messages.
"""

import json
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

from vllm_kiln.locking.candidates import Candidate

HOST = "127.0.0.1"
_PAGE_TYPE = "application/vnd.pypi.simple.v1+json"


def wheel_name(name: str, version: str) -> str:
    return f"{name.replace('-', '_')}-{version}-py3-none-any.whl"


class IndexRelay(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(
        self, offered: Callable[[int, str], list[Candidate]], metadata: Callable[[Candidate], str]
    ) -> None:
        """`offered` is given the number of an index, and the name of a package."""
        super().__init__((HOST, 0), _Handler)
        self._offered = offered
        self._metadata = metadata
        # Private packages are listed here, so other users of this machine must not guess the paths.
        self._root = secrets.token_hex()
        self._by_path: dict[str, Candidate] = {}
        self.failure: Exception | None = None
        """The first error that the relay met. uv learns only that a request failed."""

    def address(self, place: int) -> str:
        return f"http://{HOST}:{self.server_port}/{self._root}/{place}"

    def handle_error(self, *_: object) -> None:
        """Only a connection that uv has closed comes here."""

    def answer(self, path: str) -> tuple[str, str] | None:
        """The content type and the text at a path."""
        if path in self._by_path:
            return "text/plain", self._metadata(self._by_path[path])
        parts = path.strip("/").split("/")
        if len(parts) != 3 or parts[0] != self._root or not parts[1].isdecimal():
            return None
        name = parts[2]
        files = [self._entry(candidate) for candidate in self._offered(int(parts[1]), name)]
        if not files:
            return None
        return _PAGE_TYPE, json.dumps({"meta": {"api-version": "1.0"}, "name": name, "files": files})

    def _entry(self, candidate: Candidate) -> dict[str, object]:
        name = wheel_name(candidate.name, candidate.version)
        path = f"/{self._root}/files/{quote(name)}"
        self._by_path[f"{path}.metadata"] = candidate
        entry: dict[str, object] = {"filename": name, "url": path, "hashes": {}, "core-metadata": True}
        if candidate.file:
            entry["requires-python"] = candidate.file.requires_python
            entry["yanked"] = candidate.file.is_yanked
        return entry


class _Handler(BaseHTTPRequestHandler):
    server: IndexRelay

    def do_GET(self) -> None:
        try:
            answer = self.server.answer(self.path)
        except Exception as error:
            self.server.failure = self.server.failure or error
            self.send_error(HTTPStatus.BAD_REQUEST)  # uv neither retries this, nor goes on without it.
            return
        if answer is None:
            self.send_error(HTTPStatus.NOT_FOUND)
            return
        content_type, text = answer
        body = text.encode()
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def serving(relay: IndexRelay) -> Iterator[None]:
    with relay:
        threading.Thread(target=relay.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield
        finally:
            relay.shutdown()
