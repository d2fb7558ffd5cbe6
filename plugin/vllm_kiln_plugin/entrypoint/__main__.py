"""Replace this process with `vllm serve`, so that signals and the exit code need no forwarding."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from .. import manifest
from ..serve_flags import FlagError
from . import StartError, home, init, launch, patches, state
from .limits import read_limits

USAGE = """\
usage: docker run -p 8000:8000 IMAGE MODEL [vllm serve options]

MODEL is a Hugging Face name, such as HuggingFaceTB/SmolLM2-135M-Instruct, or a mounted folder.
--help lists vLLM's options. For a shell, use docker run -it --entrypoint bash IMAGE.
"""


def _vllm_command() -> list[str]:
    script = shutil.which("vllm", path=os.path.dirname(sys.executable)) or shutil.which("vllm")
    if script is None:
        raise StartError(f"no vllm command is beside {sys.executable} or on PATH. Rebuild the image.")
    with open(script, "rb") as file:
        first_line = file.readline(300)
    # Its own Python may be the one beneath this venv, which has vLLM but not our plugin.
    return [sys.executable, script] if first_line.startswith(b"#!") and b"python" in first_line else [script]


def main(arguments: list[str]) -> int:
    if not arguments:
        sys.stderr.write(USAGE)
        return 2
    try:
        if os.getpid() == 1:
            init.fork_under_init()
        plan = launch.plan(arguments, os.environ, manifest.spec(manifest.home()), read_limits(Path("/")))
        plan.notes += patches.confirm(plan.environment, manifest.home())
        environment = {**plan.environment, **home.settle(plan.environment)}
        environment |= state.start(plan.command, environment)
        vllm = _vllm_command()
        for note in plan.notes:
            print(f"vllm-kiln: {note}", file=sys.stderr, flush=True)
        os.execve(vllm[0], [*vllm, "serve", *plan.command.words()], environment)
    except (StartError, FlagError, manifest.ManifestError, OSError) as error:
        print(f"vllm-kiln: {error}", file=sys.stderr)
        return getattr(error, "exit_code", StartError.exit_code)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
