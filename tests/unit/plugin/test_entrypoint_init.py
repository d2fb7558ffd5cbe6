import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import vllm_kiln_plugin

ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(vllm_kiln_plugin.__file__).parents[1])}
# The real entrypoint, told that it is process 1 and given orphans as that would be (PR_SET_CHILD_SUBREAPER).
AS_PROCESS_1 = """
import ctypes, os, signal, sys, time
from vllm_kiln_plugin.entrypoint import __main__ as entrypoint
assert ctypes.CDLL(None).prctl(36, 1, 0, 0, 0) == 0
init, os.getpid = os.getpid(), lambda: 1
def serve(folder):
    assert os.getppid() == init and not signal.pthread_sigmask(signal.SIG_BLOCK, [])
    signal.alarm(30)
    exec(sys.argv[1], globals())
entrypoint.manifest.spec = serve
entrypoint.main(["model"])
"""
ORPHANS = """
read, write = os.pipe()
if os.fork() == 0:
    if (orphan := os.fork()) == 0:
        while os.getppid() != init: time.sleep(0.01)
        os._exit(9)
    os.write(write, str(orphan).encode())
    os._exit(0)
orphan = int(os.read(read, 20))
while os.path.exists(f"/proc/{orphan}"): time.sleep(0.01)
sys.exit(5)
"""
ECHOES_SIGNALS = """
awaited = {signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
print("ready", flush=True)
while (number := signal.sigwait(awaited)) != signal.SIGTERM: print(number.name, flush=True)
sys.exit(0)
"""


@contextmanager
def started(server, prelude="", **options):
    command = [sys.executable, "-c", prelude + AS_PROCESS_1, server]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True, **options) as init:
        try:
            yield init
        finally:
            init.terminate()


@pytest.mark.parametrize(
    ("server", "code"), [("sys.exit(7)", 7), ("signal.raise_signal(signal.SIGKILL)", 137), (ORPHANS, 5)]
)
def test_orphans_are_reaped_and_the_exit_code_is_the_servers(server, code):
    with started(server) as init:
        assert init.wait(60) == code


def test_each_signal_reaches_the_server_once():
    keyboard, terminal = pty.openpty()
    take_terminal = "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0)"
    with started(ECHOES_SIGNALS, take_terminal, stdin=terminal, start_new_session=True) as init:
        assert init.stdout.readline() == "ready\n"
        for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGINT):
            init.send_signal(number)
            assert init.stdout.readline() == f"{number.name}\n"
        # Held still, so that a forwarded Ctrl-C could not merge with the terminal's own.
        init.send_signal(signal.SIGSTOP)
        os.waitpid(init.pid, os.WUNTRACED)
        os.write(keyboard, b"\x03")
        assert init.stdout.readline() == "SIGINT\n"
        init.send_signal(signal.SIGCONT)
        init.terminate()
        assert (init.stdout.read(), init.wait(60)) == ("", 0)
    os.close(keyboard)
    os.close(terminal)
