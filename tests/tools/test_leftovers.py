import os
import signal
import subprocess
import sys

import pytest

from support.devices import CHECKOUT

# The real entry point, around a verb that waits in the middle of its work.
SLOW_VERB = """
import os, sys, time
from pathlib import Path
from vllm_kiln._util.cache import find_cache
from vllm_kiln.cli import commands, main

def run(self, json):
    cache = find_cache(os.environ)
    with cache.scratch() as folder, cache.replacing(Path(sys.argv.pop(), "image.tar")) as partial:
        partial.write_text("half")
        (folder / "copy").write_text("weights")
        print(folder, partial, flush=True)
        time.sleep(60)

commands.Commands.list, sys.argv[1:] = run, ["list", "--images", sys.argv[1]]
main.run()
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_run_leaves_nothing_once_it_or_the_next_run_has_ended(kiln, tmp_path, number):
    with subprocess.Popen(
        [sys.executable, "-c", SLOW_VERB, tmp_path],
        stdout=subprocess.PIPE,
        text=True,
        cwd=CHECKOUT,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as process:
        paths = process.stdout.readline().split()
        assert kiln("list").code == 0
        assert list(map(os.path.exists, paths)) == [True, True]  # A living run's are left alone.
        process.send_signal(number)
    is_killed = number == signal.SIGKILL
    assert process.returncode == (-number if is_killed else 130)
    assert list(map(os.path.exists, paths)) == [is_killed] * 2
    assert kiln("list").code == 0
    assert list(map(os.path.exists, paths)) == [False] * 2
