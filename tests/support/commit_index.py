"""Stand-ins on loopback for vLLM's index of commits, as its upload scripts lay it out, and for its repository."""

import json
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote

from support.mirror import vllm_tree, wheel

TAG = "cp38-abi3-manylinux_2_28_x86_64"
BUILT = {"vllm/_C.abi3.so": "kernels", "vllm/third_party/gemm/__init__.py": "VENDORED = True\n"}


def compiled_tree(requires=(), on_cuda=()):
    """The source of a vLLM that has kernels."""
    return {
        **vllm_tree(requires),
        "requirements/cuda.txt": "".join(f"{line}\n" for line in ("-r common.txt", *on_cuda)),
        "pyproject.toml": '[tool.ruff]\nline-length = 80\n[project.scripts]\nvllm = "vllm:main"\n',
        "CMakeLists.txt": "project(vllm)\n",
        "csrc/attention.cu": "// one\n",
        "vllm/third_party/__init__.py": "",
        "vllm/unused.py": "",
    }


def compiled_wheel(version, tree, requires, tag=TAG, built=BUILT):
    files = {name: text for name, text in tree.items() if name.startswith("vllm/")}
    return wheel("vllm", version, requires, files | built, tag)


def git(folder, *words):
    command = ["git", "-c", "user.name=test", "-c", "user.email=", *words]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout.strip()


def write_files(folder, files):
    """None removes a file."""
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            path.unlink()
        else:
            path.write_text(text)


class CommitIndex:
    def __init__(self, folder):
        self.folder = folder / "served"
        self.clone = folder / "clone"
        self.asked = []
        for path in (self.folder, self.clone):
            path.mkdir(parents=True)
        git(self.clone, "init", "-q", "-b", "main")
        git(self.folder, "init", "-q", "--bare", "-b", "main", "vllm.git")
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=self.folder))
        self._server.asked = self.asked
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.repository = f"{self.url}/vllm.git"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def settings(self, prefix=""):
        """Lines for [mirrors] in kiln.toml."""
        return f'{prefix}vllm_wheels = "{self.url}"\n{prefix}vllm_git = "{self.repository}"\n'

    def commit(self, files, branch="main"):
        git(self.clone, "checkout", "-q", "-B", branch)
        write_files(self.clone, files)
        git(self.clone, "add", "--all", "--force")
        git(self.clone, "commit", "-q", "--allow-empty", "-m", "Change")
        git(self.clone, "push", "-q", "--force", self.folder / "vllm.git", branch)
        git(self.folder / "vllm.git", "update-server-info")
        return git(self.clone, "rev-parse", "HEAD")

    def publish(self, commit, *wheels):
        """Each wheel is a name, with its bytes or its path. The commit also becomes the nightly."""
        listed = []
        for name, content in wheels:
            file = self.folder / commit / name
            file.parent.mkdir(exist_ok=True)
            if isinstance(content, Path):
                file.symlink_to(content)
            else:
                file.write_bytes(content)
            path = quote(f"../../{commit}/{name}")
            listed.append({"package_name": "vllm", "variant": None, "filename": name, "path": path})
        for place in (commit, "nightly"):
            write_files(self.folder, {f"{place}/vllm/metadata.json": json.dumps(listed)})


class _Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.path = self.path.replace("+", " ")  # As the real index's storage does.
        super().do_GET()

    def log_message(self, *_):
        pass
