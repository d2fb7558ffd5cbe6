import json
import subprocess
import sys
from pathlib import Path

import pytest

import vllm_kiln_plugin

BUILDS = "class {}:\n def __init__(self, config): {}\n"
WORKER = "class WorkerWrapperBase:\n def init_worker(self, kwargs): pass\n"
PLATFORMS = "class Cpu: pass\n_current_platform = Cpu()\ndef __getattr__(name): raise SystemExit(name)"
PRELUDE = """
import os, vllm_kiln_plugin.startup, vllm.platforms
from types import SimpleNamespace as N
config = N(model_config=N(dtype="torch.bfloat16"), cache_config=N(block_size=16))
"""


@pytest.fixture
def reports(tmp_path):
    def run(modules, script, server_pid="1", **variables):
        for name, text in ({"platforms": PLATFORMS} | modules).items():
            path = tmp_path / "vllm" / f"{name}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        environment = {
            "PYTHONPATH": str(Path(vllm_kiln_plugin.__file__).parents[1]),
            "KILN_STATE_DIR": str(tmp_path),
            "KILN_SERVER_PID": server_pid,
            **variables,
        }
        subprocess.run([sys.executable, "-c", PRELUDE + script], cwd=tmp_path, env=environment, check=True)
        found = [json.loads(path.read_text()) for path in tmp_path.glob("processes/*")]
        return sorted(found, key=lambda report: report["roles"])

    return run


@pytest.mark.parametrize("app", ["entrypoints/openai/api_server", "entrypoints/launchers/app"])
def test_a_forked_core_reports_its_own_roles_and_final_config(reports, app):
    modules = {
        app: "def build_app(args): return args",
        "v1/engine/core": BUILDS.format(
            "EngineCore", "self.vllm_config = config; config.cache_config.block_size = 8"
        ),
        "v1/worker/worker_base": WORKER,
    }
    script = f"""
import inspect
from vllm.{app.replace("/", ".")} import build_app
from vllm.v1.engine.core import EngineCore
from vllm.v1.worker.worker_base import WorkerWrapperBase
assert build_app(3) == 3
assert build_app.__name__ == "build_app"
assert str(inspect.signature(build_app)) == "(args)"
if os.fork():
    assert os.wait()[1] == 0
else:
    WorkerWrapperBase().init_worker([])
    EngineCore(config)
    vllm_kiln_plugin.process_report.add_section("patches", lambda: dict(a="applied"))
"""
    core, front = reports(modules, script)
    assert core["roles"] == ["engine-core", "worker"]
    assert front["roles"] == ["front-end"]
    assert core["config"] == {"dtype": "bfloat16", "block_size": 8}
    assert core["patches"] == {"a": "applied"}
    assert front["patches"] == {}
    assert core["platform"] == front["platform"] == "vllm.platforms.Cpu"


V0_ENGINE = BUILDS.format("LLMEngine", "vars(self).update(vars(config))")
START_V0 = "from vllm.engine.llm_engine import LLMEngine; LLMEngine(config)"


def test_the_v0_engine_is_a_core_and_detection_is_never_started(reports):
    undetected = PLATFORMS.replace("= Cpu()", "= None")
    [core] = reports({"engine/llm_engine": V0_ENGINE, "platforms": undetected}, START_V0)
    assert core["roles"] == ["engine-core"]
    assert core["config"]["block_size"] == 16
    assert core["platform"] is None


def test_an_alias_of_the_v1_client_is_no_core(reports):
    assert not reports({"client": V0_ENGINE, "engine/llm_engine": "from ..client import LLMEngine"}, START_V0)


def test_nothing_is_loaded_outside_a_server(reports):
    script = f"{START_V0}; assert not hasattr(vllm_kiln_plugin, 'process_report')"
    assert not reports({"engine/llm_engine": V0_ENGINE}, script, server_pid="")


def test_a_watched_module_is_reported_even_if_it_is_imported_late(reports):
    modules = {"entrypoints/openai/api_server": "def build_app(args): pass", "late": "", "never": ""}
    script = """
from vllm.entrypoints.openai.api_server import build_app
build_app(None)
import vllm.late
"""
    (report,) = reports(modules, script, KILN_WATCH_MODULES="vllm.late,vllm.never")
    assert report["imported"] == ["vllm.late"]
