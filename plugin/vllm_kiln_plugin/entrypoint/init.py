"""What process 1 owes a container whose base has no init: signals passed on, and orphans reaped.

It also runs as a script, so it imports nothing of its package.
"""

import os
import signal
import sys
from contextlib import suppress

_FAULTS = {signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV, signal.SIGTRAP}
_AWAITED = signal.valid_signals() - _FAULTS - {signal.SIGKILL, signal.SIGSTOP}
_FROM_A_TERMINAL = {signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, signal.SIGWINCH}
_SENT_BY_THE_KERNEL = 0x80


def fork_under_init() -> None:
    """Return in a child. This process stays behind as its init, and exits when the child does."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # The kernel drops a signal that process 1 does not handle, but holds a blocked one, even across exec.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    server = os.fork()
    if server == 0:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        return
    # A bare interpreter lets go of whatever the base's start-up hooks have imported.
    with suppress(OSError):
        os.execv(sys.executable, [sys.executable, "-S", "-B", __file__, str(server)])
    os._exit(_supervise(server))


def _supervise(server: int) -> int:
    while (exit_code := _reap(server)) is None:
        received = signal.sigwaitinfo(_AWAITED)
        # Ctrl-C reaches the whole process group; a second one would make the server skip its clean stop.
        has_it = received.si_signo in _FROM_A_TERMINAL and received.si_code == _SENT_BY_THE_KERNEL
        if received.si_signo != signal.SIGCHLD and not has_it:
            os.kill(server, received.si_signo)
    return exit_code


def _reap(server: int) -> int | None:
    """Collect the processes that have ended. Returns the server's exit code if it is among them."""
    while True:
        ended, status = os.waitpid(-1, os.WNOHANG)
        if ended == 0:
            return None
        if ended == server:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(_supervise(int(sys.argv[1])))
