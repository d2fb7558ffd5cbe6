"""A command imports only what it needs. Imports are most of the time that a short command takes."""

import subprocess
import sys

import pytest

from vllm_kiln._util import paths

RUN = "import sys; from vllm_kiln.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"


@pytest.mark.parametrize(
    ("words", "needed", "not_needed"),
    [
        (
            ["list"],
            "vllm_kiln.commands.states",
            ["docker", "requests", "jinja2", "rich", "vllm_kiln.planning"],
        ),
        (
            ["build", "--device=cpu"],
            "vllm_kiln.commands.one_build",
            ["rich", "vllm_kiln.publishing", "vllm_kiln.scanning", "vllm_kiln.offline", "vllm_kiln.serving"],
        ),
    ],
)
def test_a_command_does_not_load_the_others(words, needed, not_needed):
    result = subprocess.run(
        [sys.executable, "-c", RUN, *words], cwd=paths.DATA, capture_output=True, text=True, check=True
    )
    modules = result.stdout.splitlines()[-1].split()
    assert needed in modules
    assert [name for name in not_needed if name in modules] == []
