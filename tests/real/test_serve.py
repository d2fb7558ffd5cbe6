"""`serve`, and the Compose file of the example with one service, each starting a real image."""

import json
import os
import re
import shutil
import subprocess
import time
import uuid

import pytest
import requests

from support.devices import CHECKOUT, KILN, docker, run_kiln
from support.ports import free_port

KEY = "open-sesame-42"
AWKWARD = "my $HOME $(PATH) ${x:-y} 'q' \"r\""
SMALL = ("--max-model-len", "256", "--kv-cache-memory-bytes", "100000000")


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def serve(images, cpu_image, smoke_model, port):
    """The verb's words, for a device of this test's own, so that its cache volume is nobody else's."""
    name = f"served-{uuid.uuid4().hex[:8]}"
    images.add(name, 'extends = "cpu"')
    volume = f"kiln-{name}-cache-10001"
    where = ("--image", cpu_image, "--model", smoke_model.folder, "--port", port)
    yield ["serve", "--images", str(images), "--device", name, *map(str, where)]
    for container in docker("ps", "-aq", f"--filter=volume={volume}").split():
        docker("rm", "-f", container)
    docker("volume", "rm", volume, check=False)


def ask(port, model, key):
    with requests.Session() as session:
        session.trust_env = False
        body = {"model": model, "prompt": "The capital of France is", "max_tokens": 5, "temperature": 0}
        headers = {"Authorization": f"Bearer {key}"}
        return session.post(
            f"http://127.0.0.1:{port}/v1/completions", json=body, headers=headers, timeout=120
        )


def test_serve_waits_until_ready_and_keeps_the_key_to_itself(serve, port, smoke_model):
    output = run_kiln(*serve, "--", *SMALL, "--api-key", KEY)
    assert "Paris" in ask(port, smoke_model.folder.name, KEY).text
    assert ask(port, smoke_model.folder.name, "wrong").status_code == 401
    container = re.search(r"docker stop (\S+)", output)[1]
    (found,) = json.loads(docker("inspect", container))
    assert KEY not in output + json.dumps(found["Args"])
    assert "VLLM_NO_USAGE_STATS=1" in found["Config"]["Env"]
    assert found["HostConfig"]["PortBindings"] == {
        "8000/tcp": [{"HostIp": "127.0.0.1", "HostPort": str(port)}]
    }
    assert "Choose another with --port" in run_kiln(*serve, expect=3)


def test_a_death_is_explained_and_leaves_no_container(serve):
    output = run_kiln(*serve, "--", "--no-such-flag", expect=5)
    assert "vLLM refused a flag" in output
    assert not docker("ps", "-aq", f"--filter=volume=kiln-{serve[4]}-cache-10001")


@pytest.fixture
def chat(tmp_path, cpu_image):
    """The flags that name the example's device for the CPU, under a name of this test's own."""
    name = f"chat-{uuid.uuid4().hex[:8]}"
    folder = shutil.copytree(CHECKOUT / "examples/one-service", tmp_path / "example")
    (folder / "chat-cpu").rename(folder / name)
    yield ["--images", str(folder), "--device", name]
    docker("volume", "rm", f"kiln-{name}-cache-10001", check=False)
    docker(
        "rmi",
        *docker("images", "--format={{.Repository}}:{{.Tag}}", f"vllm-kiln/{name}").split(),
        check=False,
    )


def test_the_example_builds_and_its_compose_file_starts(chat, smoke_model, port, tmp_path):
    shown = run_kiln("shell", *chat, "--build", "--", "sh", "-c", "command -v vllm; echo $PATH")
    assert shown.endswith(":/opt/team/bin\n")
    options = ["--model", str(smoke_model.folder), "--port", str(port), "--print", "compose"]
    words = [*KILN, "serve", *chat, *options, "--", *SMALL, "--served-model-name", AWKWARD, "--api-key", KEY]
    text = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    assert KEY not in text
    assert 'VLLM_NO_USAGE_STATS: "1"' in text
    (tmp_path / "compose.yaml").write_text(text)
    compose = ["docker-compose", "-p", chat[3], "-f", str(tmp_path / "compose.yaml")]
    environment = {**os.environ, "VLLM_API_KEY": KEY, "COMPOSE_HTTP_TIMEOUT": "600"}
    try:
        subprocess.run([*compose, "up", "-d"], env=environment, check=True)
        container = subprocess.check_output([*compose, "ps", "-q"], env=environment, text=True).strip()
        while (
            state := docker("inspect", "-f", "{{.State.Health.Status}} {{.RestartCount}}", container)
        ) == "starting 0":
            time.sleep(1)
        assert state == "healthy 0", docker("logs", container)
        assert "Paris" in ask(port, AWKWARD, KEY).text
        assert ask(port, AWKWARD, "wrong").status_code == 401
        assert "/opt/team/chat.jinja" in docker("logs", container)
    finally:
        subprocess.run([*compose, "down"], env=environment, check=True)
