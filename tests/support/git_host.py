"""A git host on loopback, and a repository from which git makes the diffs that it serves."""

import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.registry import run

LOGIN_PAGE = "<!DOCTYPE html><html><body>Sign in</body></html>"


@dataclass
class Reply:
    body: str | bytes = ""
    status: int = 200
    headers: dict = field(default_factory=dict)


class GitHost:
    """`replies` maps a path with its query to a text or a `Reply`. Any other request is answered with 404."""

    def __init__(self):
        self.replies = {}
        self.asked = []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.host = self
        self._server.handle_error = lambda *_: None  # A client hangs up on a reply that is too large.
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.host.asked.append(self)
        reply = self.server.host.replies.get(self.path, Reply(status=404))
        if not isinstance(reply, Reply):
            reply = Reply(reply)
        body = reply.body.encode() if isinstance(reply.body, str) else reply.body
        self.send_response(reply.status)
        headers = {"Content-Type": "text/plain", "Content-Length": str(len(body))} | reply.headers
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Repository:
    def __init__(self, folder, files):
        self.folder = folder
        folder.mkdir()
        self.git("init", "-q")
        self.commit(files)

    def git(self, *words):
        return run("git", "-c", "user.name=test", "-c", "user.email=", *words, cwd=self.folder)

    def commit(self, files, message="Change", modes=None):
        """A file with no text is deleted. Returns the commit's diff."""
        for name, text in files.items():
            file = self.folder / name
            file.parent.mkdir(parents=True, exist_ok=True)
            if text is None:
                file.unlink()
            else:
                file.write_bytes(text.encode())
        for name, mode in (modes or {}).items():
            (self.folder / name).chmod(mode)
        self.git("add", "--all")
        self.git("commit", "-q", "-m", message)
        return self.git("show", "--format=", "--find-renames")
