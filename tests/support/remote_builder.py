"""A BuildKit that sees none of this engine's images: the one inside Debian's engine, run in a container."""

import socket
import socketserver
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from support.devices import docker
from support.engine import FIXTURE_OS
from support.vendor_bases import make_image

_DOCKERFILE = f"""
FROM {FIXTURE_OS}
RUN apt-get update -o Acquire::Languages=none && apt-get install --yes --no-install-recommends docker.io
COPY root /
VOLUME /var/lib/docker
CMD ["/usr/sbin/dockerd", "--host=unix:///sockets/engine", "--iptables=false", "--bridge=none"]
"""
_UPGRADE = b"POST /grpc HTTP/1.1\r\nHost: engine\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n"


def _pump(source, target):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


class _ToBuildKit(socketserver.BaseRequestHandler):
    """An engine serves BuildKit's own protocol after an HTTP upgrade, which buildx's remote driver does not ask for."""

    def handle(self):
        with socket.socket(socket.AF_UNIX) as engine:
            engine.connect(self.server.engine)
            engine.sendall(_UPGRADE)
            head = b""
            while not head.endswith(b"\r\n\r\n") and (byte := engine.recv(1)):
                head += byte
            threading.Thread(target=_pump, args=(self.request, engine), daemon=True).start()
            _pump(engine, self.request)


@contextmanager
def remote_buildkit(folder):
    """Yield its address."""
    settings = {"/etc/docker/daemon.json": '{"features": {"containerd-snapshotter": true}}'}
    image = make_image("vllm-kiln/test:builder", _DOCKERFILE, settings, folder)
    with (
        tempfile.TemporaryDirectory() as sockets,
        socketserver.ThreadingTCPServer(("127.0.0.1", 0), _ToBuildKit) as relay,
    ):
        relay.engine, relay.daemon_threads = f"{sockets}/engine", True
        container = docker(
            "run", "-d", "--privileged", "--network=none", f"--volume={sockets}:/sockets", image
        )
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            while not Path(relay.engine).exists():
                assert docker("inspect", "--format={{.State.Running}}", container) == "true", (
                    "the builder died"
                )
                time.sleep(0.2)
            docker("--host", f"unix://{relay.engine}", "version")
            yield f"tcp://127.0.0.1:{relay.server_address[1]}"
        finally:
            relay.shutdown()
            docker("rm", "--force", "--volumes", container)
