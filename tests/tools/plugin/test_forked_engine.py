"""A fast start forks the engine, which must not keep the server's port."""

import os
import subprocess
import sys

from support.devices import CHECKOUT

LAUNCHER = """
import socket
def create_server_socket(address):
    return socket.create_server(address)
"""
SERVER = """
import os
from vllm_kiln_plugin.portable import fast_start
fast_start.install()
from vllm.entrypoints.launchers.launcher import create_server_socket
listener = create_server_socket(("127.0.0.1", 0))
descriptor = f"/proc/self/fd/{listener.fileno()}"
if os.fork():
    os.wait()
    print("server", os.path.lexists(descriptor))
else:
    print("engine", os.path.lexists(descriptor))
"""


def test_only_the_server_keeps_its_socket(tmp_path):
    (folder := tmp_path / "vllm/entrypoints/launchers").mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").touch()
    (folder / "launcher.py").write_text(LAUNCHER)
    environment = {**os.environ, "PYTHONPATH": f"{tmp_path}:{CHECKOUT / 'plugin'}"}
    printed = subprocess.check_output([sys.executable, "-c", SERVER], env=environment, text=True)
    assert printed.splitlines() == ["engine False", "server True"]
