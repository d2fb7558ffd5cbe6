"""The script that comes with an exported image, in a real shell."""

import json
import os
import subprocess

import pytest

from support.registry import run
from vllm_kiln.building.manifest import Manifest
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.planning.document import device_document
from vllm_kiln.publishing.archive import run_script


def script_of(device, folder, **locked):
    (folder / "run.sh").write_text(
        run_script("vllm-kiln/x:1", Manifest.model_validate(device_document(device) | locked))
    )
    return folder / "run.sh"


def started_with(script, *words, **variables):
    """The arguments that it gives `docker run`."""
    fake = script.with_name("docker")
    fake.write_text("#!/usr/bin/env python3\nimport json, sys\nprint(json.dumps(sys.argv[1:]))\n")
    fake.chmod(0o755)
    environment = {**os.environ, "PATH": f"{script.parent}:{os.environ['PATH']}", **variables}
    result = subprocess.run(["sh", script, *words], capture_output=True, text=True, env=environment)
    return json.loads(result.stdout) if result.returncode == 0 else result.stderr


def test_every_run_script_passes_shellcheck(tmp_path):
    for device in Catalog().select(["all"]):
        assert run("shellcheck", script_of(device, tmp_path)) == ""


def test_run_script_needs_no_model_if_the_image_has_one(tmp_path):
    model = {"name": "org/baked", "revision": "0" * 40, "folder": "/opt/model"}
    script = script_of(Catalog().load("cpu"), tmp_path, model=model)
    assert run("shellcheck", script) == ""
    assert started_with(script)[-1] == "vllm-kiln/x:1"
    assert started_with(script, "--seed", "1")[-3:] == ["vllm-kiln/x:1", "--seed", "1"]


def test_run_script_wires_the_customers_own_cards(images, tmp_path):
    nodes = tmp_path / "it's $dev"
    table = {
        "card_nodes": [f"{nodes}/card{{n}}", f"?{nodes}/extra{{n}}"],
        "mounts": [f"{nodes}/smi"],
        "nodes": [],
    }
    images.add(
        "card",
        'extends = "mlu370"\n[hardware]\n' + "".join(f"{k} = {json.dumps(v)}\n" for k, v in table.items()),
    )
    script, model = script_of(images.load("card"), tmp_path), tmp_path / "my model"
    model.mkdir()
    nodes.mkdir()
    for name in ("card2", "card3", "extra3", "smi"):
        (nodes / name).touch()
    assert f"no {nodes}/card0" in started_with(script, model)
    words = started_with(script, model, "--seed", "a b", CARDS="2,3")
    devices = {words[place + 1] for place, word in enumerate(words) if word == "--device"}
    assert devices == {f"{nodes}/{name}" for name in ("card2", "card3", "extra3")}
    assert {
        "MLU_VISIBLE_DEVICES=0,1",
        "--shm-size=64g",
        f"{nodes}/smi:{nodes}/smi:ro",
        "127.0.0.1:8000:8000",
    } < set(words)
    assert words[words.index("vllm-kiln/x:1") + 1 :] == [
        *("/model", "--served-model-name=my model", "--tensor-parallel-size", "2", "--seed", "a b")
    ]


@pytest.fixture
def script(tmp_path, monkeypatch):
    for name in ("VLLM_API_KEY", "VLLM_NO_USAGE_STATS"):
        monkeypatch.delenv(name, raising=False)
    return script_of(Catalog().load("cpu"), tmp_path)


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "192.0.2.1"])
@pytest.mark.parametrize("words", [[], ["--api-key="], ["--api-key", ""]])
def test_run_script_refuses_the_network_without_a_key(script, host, words):
    assert "ALLOW_NO_KEY=1" in started_with(script, "a/b", *words, HOST=host, VLLM_API_KEY="")


@pytest.mark.parametrize(("words", "key"), [([], "k3y"), (["--api-key", "k3y"], ""), (["--api_key=k3y"], "")])
def test_run_script_serves_the_network_with_a_key(script, words, key):
    started = started_with(script, "a/b", *words, HOST="0.0.0.0", VLLM_API_KEY=key)
    assert {"0.0.0.0:8000:8000", "KILN_REQUIRE_API_KEY=1"} < set(started)


def test_run_script_is_open_if_the_user_says_so(script):
    started = started_with(script, "a/b", HOST="0.0.0.0", ALLOW_NO_KEY="1")
    assert "0.0.0.0:8000:8000" in started
    assert "KILN_REQUIRE_API_KEY=1" not in started


def test_run_script_turns_usage_reporting_off_unless_asked_for(script):
    assert "VLLM_NO_USAGE_STATS=1" in started_with(script, "a/b")
    assert "VLLM_NO_USAGE_STATS=0" in started_with(script, "a/b", VLLM_NO_USAGE_STATS="0")


def test_run_script_keeps_the_compile_caches_in_the_volume_that_serve_uses(tmp_path):
    words = started_with(script_of(Catalog().load("cpu-native"), tmp_path), "org/name")
    assert "kiln-cpu-native-cache-10001:/home/kiln/.cache/vllm" in words
