"""A stand-in for vLLM's own CPU wheel: its source release and requirements, with kernels from a real image."""

import io
import re
import subprocess
import tarfile
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

from support.devices import CHECKOUT
from support.mirror import wheel
from support.site import this_site
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.locking.lock_file import read_lock

BUILT_FILES = (
    "cd /opt/conda/lib/python3.12/site-packages; tar c vllm/_C*.so vllm/_version.py vllm-*/entry_points.txt"
)


def _files(archive):
    return {entry.name: archive.extractfile(entry).read() for entry in archive if entry.isfile()}


def cpu_wheel(native_image, folder):
    locked = read_lock(CHECKOUT / "images/cpu-native/linux-amd64.lock").vllm
    Packages(this_site()).fetch([locked])
    with tarfile.open(Packages(this_site()).path(locked.sha256)) as release:
        source = {name.partition("/")[2]: content for name, content in _files(release).items()}
    lines = (source["requirements/common.txt"] + b"\n" + source["requirements/cpu.txt"]).decode().splitlines()
    requires = [re.sub(r"\s+#.*", "", line) for line in lines if line[:1].isalpha()]
    command = ["docker", "run", "--rm", "--network=none", "--entrypoint=sh", native_image, "-c", BUILT_FILES]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command))) as built:
        files = {name: content for name, content in source.items() if name.startswith("vllm/")} | _files(
            built
        )
    name, content = wheel("vllm", f"{locked.version}+cpu", requires, files, "cp38-abi3-manylinux_2_35_x86_64")
    (folder / name).write_bytes(content)
    return folder / name


@contextmanager
def served(file):
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=file.parent)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/{quote(file.name)}"
        finally:
            server.shutdown()
