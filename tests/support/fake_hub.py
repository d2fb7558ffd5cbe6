"""A loopback server with enough of Hugging Face's and ModelScope's HTTP APIs for their real clients."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_HEADER = json.dumps({"w": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]}}).encode()
WEIGHTS = len(_HEADER).to_bytes(8, "little") + _HEADER + b"abcd"
SERVABLE = {"config.json": b"{}", "tokenizer.json": b"{ }", "model.safetensors": WEIGHTS}
NOT_NEEDED = {"README.md": b"#", "pytorch_model.bin": b"bin", "onnx/config.json": b"[]", "m.onnx": b"onnx"}


class FakeHub(ThreadingHTTPServer):
    """It holds `org/model`; `org/gated` is refused."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {**SERVABLE, **NOT_NEEDED}
        self.commit = "a" * 40
        self.tags_are_hashes = True
        self.xet_storage = ""
        """The address to which it sends a client that speaks Xet."""
        self.refused_file = ""
        self.asked = []
        self.address = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        path, query, files = unquote(url.path), parse_qs(url.query), self.server.files
        revision = re.search(r"/revision/(.+)", path)
        self.server.asked.append(path)
        self.server.asked += query.get("FilePath", [])
        if path == "/xet-token":
            expiry = 2**32
            access = {"Cas-Url": self.server.xet_storage, "Access-Token": "none", "Token-Expiration": expiry}
            body = {"casUrl": self.server.xet_storage, "accessToken": "none", "exp": expiry}
            self.reply(200, body, xet=access)
        elif "org/gated" in path:
            self.reply(403, {}, "GatedRepo")
        elif "org/model" not in path:
            self.reply(404, {}, "RepoNotFound")
        elif revision and revision[1] not in ("main", self.server.commit):
            self.reply(404, {}, "RevisionNotFound")
        elif path.startswith("/api/models/"):
            siblings = [{"rfilename": name} for name in files]
            if "blobs" in query:
                siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            self.reply(200, {"id": "org/model", "sha": self.server.commit, "siblings": siblings})
        elif path.endswith("/repo/files"):
            listing = [
                {"Path": name, "Type": "blob", "Size": len(data), "Sha256": hashlib.sha256(data).hexdigest()}
                for name, data in files.items()
            ]
            self.reply(200, {"Code": 200, "Success": True, "Data": {"Files": listing}})
        elif query.get("FilePath") == [self.server.refused_file]:
            self.reply(403, {})
        elif name := query.get("FilePath", re.findall(r"/resolve/\w+/(.+)", path)):
            offer = {"Hash": "c" * 64, "Refresh-Route": f"{self.server.address}/xet-token"}
            self.reply(200, files[name[0]], xet=offer if self.server.xet_storage else None)
        else:
            self.reply(404, {})

    do_HEAD = do_GET

    def reply(self, status, content, error_code="", xet=None):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        as_git = hashlib.sha1(b"blob %d\0%s" % (len(data), data))
        etag = (hashlib.sha256(data) if data == WEIGHTS else as_git).hexdigest()
        self.send_header("ETag", etag if self.server.tags_are_hashes else etag[:9])
        self.send_header("X-Repo-Commit", self.server.commit)
        for name, value in (xet or {}).items():
            self.send_header(f"X-Xet-{name}", str(value))
        if error_code:
            self.send_header("X-Error-Code", error_code)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def log_message(self, *_):
        pass
