"""The real entrypoint and bash, with a few lines of Python in vLLM's place."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import vllm_kiln_plugin

SERVER = """#!/usr/bin/env python
import json, os, resource, signal, sys
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("stopped cleanly")))
limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
print(json.dumps([sys.argv[1:], os.environ.get("TEAM"), limit, "KILN_SCRIPTS_DONE" in os.environ]), flush=True)
signal.pause()
"""


@pytest.fixture
def start(tmp_path):
    def started(*scripts, arguments=("org/model",), model=None):
        names = [f"it's {number}.sh" for number in range(len(scripts))]
        spec = {
            "serve": {"args": [], "kv_cache_share": 0, "start_scripts": names},
            "vllm": {"version": "0.36.0"},
        }
        files = {f"start/{name}": text for name, text in zip(names, scripts, strict=True)}
        files |= {"device.json": json.dumps({"format": 1, "spec": spec, "model": model}), "path/vllm": SERVER}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
            (tmp_path / name).chmod(0o755)
        variables = dict.fromkeys(("KILN_HOME", "KILN_STATE_DIR", "HOME"), str(tmp_path))
        variables |= {
            "PATH": f"{tmp_path}/path:{os.defpath}",
            "PYTHONPATH": str(Path(vllm_kiln_plugin.__file__).parents[1]),
        }
        command = [sys.executable, "-m", "vllm_kiln_plugin.entrypoint", *arguments]
        return subprocess.Popen(
            command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )

    return started


@pytest.mark.parametrize("ending", ["", 'exec "$@"', "shift 3; set -euo pipefail"])
def test_scripts_are_sourced_in_order_and_signals_still_reach_the_server(start, ending):
    with start(
        "export TEAM=one; ulimit -Sn 321",
        f'TEAM="$TEAM two"\n{ending}',
        arguments=["org/model", "--x", "$A b"],
    ) as server:
        assert json.loads(server.stdout.readline()) == [
            ["serve", "org/model", "--x", "$A b"],
            "one two",
            321,
            False,
        ]
        server.send_signal(signal.SIGTERM)
        assert server.stdout.read() == "stopped cleanly\n"
        assert server.wait() == 0


@pytest.mark.parametrize(
    ("script", "code"), [("exit 7", 7), ("set -e; false; true", 1), ("return 3", 3), ("exit 0", 1), ("if", 2)]
)
def test_a_script_that_fails_is_named_and_nothing_is_served(start, script, code):
    with start("true", script) as server:
        output, errors = server.communicate()
    assert server.returncode == code
    assert output == ""
    assert "the start script it's 1.sh" in errors.splitlines()[-1]


def test_a_stop_during_a_script_ends_the_container(start):
    with start("echo waiting; sleep 5 >/dev/null 2>&1") as server:
        server.stdout.readline()
        server.send_signal(signal.SIGTERM)
        assert server.wait(3) == 143


@pytest.mark.parametrize(
    ("arguments", "served"),
    [
        ([], "FOLDER --served-model-name=org/own"),
        (["serve", "org/own", "--served-model-name", "x"], "FOLDER --served-model-name x"),
        (["--port", "81"], "FOLDER --served-model-name=org/own --port 81"),
        (["org/other"], "org/other"),
    ],
)
def test_the_images_own_model_is_the_default(start, tmp_path, arguments, served):
    (tmp_path / "config.json").write_text("{}")
    with start(arguments=arguments, model={"name": "org/own", "folder": str(tmp_path)}) as server:
        words = json.loads(server.stdout.readline())[0]
        server.terminate()
    assert words == ["serve", *served.replace("FOLDER", str(tmp_path)).split()]
