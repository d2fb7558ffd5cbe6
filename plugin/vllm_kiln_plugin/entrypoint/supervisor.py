"""Stays behind as the server's parent: passes signals on, reaps orphans, and says how the server ended.

It also runs as a script, so it imports nothing of its package.
"""

import os
import signal
import sys
import time
from contextlib import suppress

_FAULTS = {signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV, signal.SIGTRAP}
_JOB_CONTROL = {signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_AWAITED = signal.valid_signals() - _FAULTS - _JOB_CONTROL - {signal.SIGKILL}
_STOPS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_FROM_A_TERMINAL = {signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH}
_SENT_BY_THE_KERNEL = 0x80
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_LAST_WORDS_SECONDS = 2


def fork_server(reports: str, last_words: str, memory_events: str, memory_limit: str) -> None:
    """Return in a child. This process exits when the child does.

    `reports` is the folder in which the server's processes describe themselves, and `last_words` the file in
    which one of them may say why the server cannot run. `memory_events` is the file in which the kernel counts
    those that it killed, and `memory_limit` the container's limit in words, if it has one.
    """
    import ctypes

    prctl = ctypes.CDLL(None).prctl
    facts = [reports, last_words, memory_events, memory_limit, str(_memory_kills(memory_events))]
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # The kernel drops a signal that process 1 does not handle, but keeps a blocked one, even across exec.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    server = os.fork()
    if server == 0:
        # SIGKILL cannot be passed on, and a server left behind would keep its card.
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        return
    # A bare interpreter lets go of whatever the base's start-up hooks have imported.
    with suppress(OSError):
        os.execv(sys.executable, [sys.executable, "-S", "-B", __file__, str(server), *facts])
    os._exit(_supervise(str(server), *facts))


def _supervise(
    server: str, reports: str, last_words: str, memory_events: str, memory_limit: str, earlier_kills: str
) -> int:
    exit_code, was_stopped = _wait(int(server))
    stated_code, _, stated_cause = _first_line(last_words).partition(" ")
    if stated_cause and not was_stopped:
        _say_last(stated_cause)
        return int(stated_code)
    # vLLM exits with 0 when its engine dies. So does `--help`, but there no process has reported.
    gave_up = exit_code == 0 and not was_stopped and os.path.isdir(reports) and bool(os.listdir(reports))
    if was_stopped or not (exit_code or gave_up):
        return exit_code
    if _memory_kills(memory_events) > int(earlier_kills):
        cause = _out_of_memory(memory_limit)
    elif gave_up:
        cause = "The server stopped although the container was not asked to, as it does when its engine dies."
    elif exit_code > 128:
        cause = f"The server was ended by signal {exit_code - 128} ({_signal_name(exit_code - 128)})."
    else:
        return exit_code
    _say_last(cause)
    return exit_code or 1


def _out_of_memory(memory_limit: str) -> str:
    cause = "The server ran out of memory, and the kernel killed one of its processes."
    if memory_limit:
        return (
            f"{cause} This container's memory limit is {memory_limit}. Raise it (--memory, or"
            " resources.limits.memory in Kubernetes), or use a smaller model or KV cache."
        )
    return f"{cause} This container has no memory limit, so free some on the host, or use a smaller model or KV cache."


def _first_line(path: str) -> str:
    with suppress(OSError), open(path, encoding="utf-8") as lines:
        return lines.readline().strip()
    return ""


def _say_last(cause: str) -> None:
    _let_orphans_finish()
    print(f"vllm-kiln: {cause}", file=sys.stderr, flush=True)


def _wait(server: int) -> tuple[int, bool]:
    """The server's exit code, and whether it was asked to stop."""
    was_stopped = False
    while True:
        exit_code = _reap(server)
        if exit_code is not None:
            return exit_code, was_stopped or bool(signal.sigpending() & _STOPS)
        received = signal.sigwaitinfo(_AWAITED)
        was_stopped |= received.si_signo in _STOPS
        # Ctrl-C reaches the whole process group; a second one would make the server skip its clean stop.
        server_got_it = received.si_signo in _FROM_A_TERMINAL and received.si_code == _SENT_BY_THE_KERNEL
        if received.si_signo != signal.SIGCHLD and not server_got_it:
            os.kill(server, received.si_signo)


def _reap(server: int) -> int | None:
    """Collect the processes that have ended. Returns the server's exit code if it is among them."""
    while True:
        ended, status = os.waitpid(-1, os.WNOHANG)
        if ended == 0:
            return None
        if ended == server:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code


def _let_orphans_finish() -> None:
    """The server's other processes write to the same log, and our line should be the last."""
    end = time.monotonic() + _LAST_WORDS_SECONDS
    with suppress(ChildProcessError):
        while _reap(0) is None and time.monotonic() < end:
            time.sleep(0.02)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return "unnamed"


def _memory_kills(events: str) -> int:
    with suppress(OSError), open(events) as lines:
        return sum(int(line.split()[1]) for line in lines if line.startswith("oom_kill "))
    return 0


if __name__ == "__main__":
    sys.exit(_supervise(*sys.argv[1:]))
