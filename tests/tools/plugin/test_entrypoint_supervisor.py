import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import vllm_kiln_plugin

# The real entrypoint, with a few lines of Python in the server's place.
SUPERVISED = """
import os, signal, sys, time
from vllm_kiln_plugin.entrypoint import __main__ as entrypoint
from vllm_kiln_plugin.entrypoint.limits import Limits
init, state = os.getpid(), os.environ["KILN_STATE_DIR"]
entrypoint.read_limits = lambda root: Limits(None, None, 900 * 2**20, f"{state}/memory.events")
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
SERVES = "os.makedirs(f'{state}/processes/1.json'); "
OUT_OF_MEMORY = "open(f'{state}/memory.events', 'w').write('oom 3\\noom_kill 2\\n'); "
LATE_ORPHAN = "os.fork() or (time.sleep(0.2), print('leaked', file=sys.stderr)); "
# As in vLLM, the process that is refused catches the error, and the server only sees that it ended.
DECLINED_IN_A_WORKER = """
import subprocess
worker = "from vllm_kiln_plugin.portable import errors; errors.{}"
subprocess.run([sys.executable, "-c", worker])
sys.exit({})
"""
AWQ = "refusal(['awq quantisation. Use other weights.', 'LoRA. Merge it.'])"


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(vllm_kiln_plugin.__file__).parents[1]))
    monkeypatch.setenv("KILN_STATE_DIR", str(tmp_path))
    (tmp_path / "memory.events").write_text("oom 1\noom_kill 1\n")


@contextmanager
def started(server, prelude="", **options):
    command = [sys.executable, "-c", prelude + SUPERVISED, server]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as init:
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


@pytest.mark.parametrize(
    ("server", "code", "last_line"),
    [
        ("sys.exit(0)", 0, ""),
        (SERVES + "sys.exit(0)", 1, "its engine dies"),
        (SERVES + "signal.raise_signal(signal.SIGKILL)", 137, "SIGKILL"),
        (OUT_OF_MEMORY + LATE_ORPHAN + "sys.exit(1)", 1, "limit is 900 MiB"),
        (OUT_OF_MEMORY + SERVES + "sys.exit(0)", 1, "limit is 900 MiB"),
        (DECLINED_IN_A_WORKER.format(AWQ, 1), 69, "support: awq quantisation. Use other weights. LoRA."),
        (DECLINED_IN_A_WORKER.format(AWQ, 0), 69, "do not support: awq"),
        (DECLINED_IN_A_WORKER.format("no_adapter('9.1', 'sdpa', ['x'])", 1), 69, "no adapter for vLLM 9.1."),
    ],
)
def test_the_last_line_says_how_the_server_ended(server, code, last_line):
    with started(server, stderr=subprocess.PIPE) as init:
        lines = init.stderr.read().splitlines()
        assert init.wait(60) == code
    assert last_line in lines[-1] if last_line else not lines


def test_a_restarted_container_does_not_repeat_its_last_refusal():
    earlier_run = (
        "import os; from vllm_kiln_plugin import last_words\n"
        "last_words.expect(os.environ['KILN_STATE_DIR']); last_words.leave(69, 'No.')"
    )
    with started("sys.exit(7)", earlier_run) as init:
        assert init.wait(60) == 7


def test_a_killed_supervisor_takes_the_server_with_it():
    with started("print('ready', flush=True); time.sleep(20); print('alive')") as init:
        assert init.stdout.readline() == "ready\n"
        init.kill()
        assert init.stdout.read() == ""


def test_each_signal_reaches_the_server_once():
    keyboard, terminal = pty.openpty()
    take_terminal = "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0)"
    with started(
        SERVES + "\n" + ECHOES_SIGNALS, take_terminal, stdin=terminal, start_new_session=True
    ) as init:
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
        assert init.stdout.read() == ""
        assert init.wait(60) == 0
    os.close(keyboard)
    os.close(terminal)
