"""A Python index and conda channel on loopback, behind a private CA and a password."""

import base64
import hashlib
import io
import json
import re
import ssl
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import trustme

PASSWORD = "s3cret-Pa55word"


def wheel(name, version, requires=(), files=None, tag="py3-none-any"):
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    contents = {
        **(files or {f"{module}/__init__.py": f"VERSION = {version!r}\n"}),
        f"{info}/METADATA": "\n".join([*metadata, *(f"Requires-Dist: {line}" for line in requires)]) + "\n",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    contents[f"{info}/RECORD"] = "".join(f'"{path}",,\n' for path in [*contents, f"{info}/RECORD"])
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for path, text in contents.items():
            archive.writestr(zipfile.ZipInfo(path), text)
    return f"{module}-{version}-{tag}.whl", stream.getvalue()


def tarball(files, compression="bz2"):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode=f"w:{compression}") as archive:
        for path, text in files.items():
            entry = tarfile.TarInfo(path)
            entry.size, entry.mtime = len(text.encode()), 1_700_000_000
            archive.addfile(entry, io.BytesIO(text.encode()))
    return stream.getvalue()


_BACKEND = """
import os, zipfile
import small
def build_wheel(folder, *_, **__):
    with zipfile.ZipFile(os.path.join(folder, {file!r}), "w") as archive:
        for name, content in {contents!r}.items():
            archive.writestr(name, content)
    return {file!r}
"""


def project(name, requires=(), is_static=True):
    """A source tree with a build backend of its own, which needs the package `small`.

    Unless it `is_static`, only that backend knows its name and requirements.
    """
    file, content = wheel(name, "1.0", requires)
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        contents = {path: archive.read(path) for path in archive.namelist()}
    system = 'build-system = { requires = ["small"], build-backend = "backend", backend-path = ["."] }\n'
    declared = (
        f'project = {{ name = "{name}", version = "1.0", dependencies = {json.dumps(list(requires))} }}\n'
    )
    return {
        "pyproject.toml": system + (declared if is_static else ""),
        "backend.py": _BACKEND.format(file=file, contents=contents),
        "code.py": "",
    }


def vllm_tree(requires=()):
    """A package that builds as vLLM does, and takes its version the same way."""
    return {
        "requirements/common.txt": "".join(f"{line}  # needed\n" for line in requires),
        "setup.py": (
            "import os, setuptools\n"
            "version = os.environ['VLLM_VERSION_OVERRIDE']\n"
            f"setuptools.setup(name='vllm', version=version, packages=['vllm'], install_requires={list(requires)})\n"
        ),
        "vllm/__init__.py": "",
        "vllm/timeouts.py": "CONNECT = 1\nREAD = 2\nWRITE = 3\n",
    }


def vllm_release(version, requires=()):
    files = {f"vllm-{version}/{path}": text for path, text in vllm_tree(requires).items()}
    return f"vllm-{version}.tar.gz", tarball(files, "gz")


class Mirror:
    def __init__(self, folder):
        self.files, self.dates, self.conda_records = {}, {}, {}
        self.damaged, self.asked = set(), []
        self.yanked = set()
        self.serves_ranges, self.bytes_sent = False, 0
        self.login = f"builder:{PASSWORD}"
        """None lets anyone in."""
        self.status_if_absent, self.status_if_refused, self.gives_hashes = 404, 401, True
        authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("localhost").configure_cert(context)
        self.ca = folder / "ca.pem"
        authority.cert_pem.write_to_path(self.ca)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self._server.mirror = self
        self._server.handle_error = lambda *_: None  # Clients hang up on the answers that they refuse.
        self.host = f"localhost:{self._server.server_port}"
        self.index = f"https://builder:{PASSWORD}@{self.host}/simple"
        self.channel = f"https://builder:{PASSWORD}@{self.host}/conda"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def publish(self, release, uploaded="2026-01-01"):
        name, self.files[release[0]] = release
        self.dates[name] = uploaded

    def publish_conda(self, name, version, holds=None):
        paths = [f"lib/python3.12/site-packages/{holds}-{version}.dist-info/METADATA"] if holds else []
        record = {"name": name, "version": version, "build": "0", "build_number": 0, "depends": []}
        listing = {"paths_version": 1, "paths": [{"_path": path, "path_type": "hardlink"} for path in paths]}
        file = f"{name}-{version}-0.tar.bz2"
        self.files[file] = tarball(
            {"info/index.json": json.dumps(record), "info/paths.json": json.dumps(listing)}
        )
        self.conda_records[file] = {**record, "subdir": "noarch", "sha256": self._sha256(file)}

    def _sha256(self, file):
        return hashlib.sha256(self.files[file]).hexdigest()

    def answer(self, path):
        *folders, last = path.strip("/").split("/")
        if last in self.files:
            return "application/octet-stream", self.files[last] + (b"!" if last in self.damaged else b"")
        if last == "repodata.json":
            records = self.conda_records if folders[-1] == "noarch" else {}
            return "application/json", json.dumps(
                {"info": {"subdir": folders[-1]}, "packages": records}
            ).encode()
        files = [
            {"filename": name, "url": f"/files/{name}", "hashes": {}}
            | ({"hashes": {"sha256": self._sha256(name)}} if self.gives_hashes else {})
            | ({"upload-time": f"{date}T00:00:00Z"} if date else {})
            | {"yanked": name in self.yanked}
            for name, date in self.dates.items()
            if name.startswith(f"{last.replace('-', '_')}-")
        ]
        page = {"meta": {"api-version": "1.0"}, "name": last, "files": files}
        return ("application/vnd.pypi.simple.v1+json", json.dumps(page).encode()) if files else None


class _Handler(BaseHTTPRequestHandler):
    # Connections stay open, as a real mirror's do. A client reads its whole CA bundle for each new one.
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        mirror = self.server.mirror
        mirror.asked.append(self.path)
        login = mirror.login and "Basic " + base64.b64encode(mirror.login.encode()).decode()
        allowed = login in (None, self.headers["Authorization"])
        found = mirror.answer(self.path) if allowed else None
        kind, body = found or ("text/plain", b"")
        status = 200 if found else mirror.status_if_absent if allowed else mirror.status_if_refused
        wanted = (
            found and mirror.serves_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        )
        self.send_response(206 if wanted else status)
        if mirror.serves_ranges:
            self.send_header("Accept-Ranges", "bytes")
        if wanted:
            first, last = int(wanted[1]), min(int(wanted[2]), len(body) - 1)
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(body)}")
            body = body[first : last + 1]
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-cache")
        self.end_headers()
        if self.command == "GET":
            mirror.bytes_sent += len(body)
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
