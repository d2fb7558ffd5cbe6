"""`--builder`, `--cache-from` and `--cache-to`, through the real buildx."""

import json
import re

import pytest

from support.devices import docker, run_python
from support.engine import build
from support.registry import run
from support.remote_builder import remote_buildkit
from vllm_kiln.paths import cache_folder


@pytest.fixture(autouse=True)
def own_buildx_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("BUILDX_CONFIG", str(tmp_path / "buildx"))


def last_log(device):
    return max(cache_folder("logs", device).glob("*-whole-*.log")).read_text()


def test_an_unknown_builder_is_refused_before_any_work(images):
    output, _ = build(images, "fixture", "--no-smoke", "--builder=absent", expect=3)
    assert "docker buildx ls" in output


def test_the_engines_own_builder_writes_an_inline_cache(images, repo):
    images.add("inline", 'extends = "fixture"')
    options = ("--builder=default", "--cache-to=type=inline", "--push", repo)
    output, image = build(images, "inline", "--no-smoke", *options)
    assert ("with the builder default" in output, image["evidence"]) == (True, "static")
    name = f"docker://{repo}@{image['digest']}"
    assert "moby.buildkit.cache.v0" in json.loads(
        run("skopeo", "inspect", "--config", "--raw", "--tls-verify=false", name)
    )


@pytest.mark.large
def test_a_remote_builder_is_sent_the_base_and_shares_its_cache(images, tmp_path):
    images.add("far", 'extends = "fixture"')
    cache, options = tmp_path / "cache", ("--no-smoke", "--builder=far")
    with remote_buildkit(tmp_path / "builder") as address:
        run("docker-buildx", "create", "--name=far", "--driver=remote", address)
        _, image = build(images, "far", *options, f"--cache-to=type=local,dest={cache},mode=max")
        assert run_python(image["id"], "import vllm.timeouts as t; print(t.READ)") == "2"
        assert "Compiling" in last_log("far")

        docker("rmi", image["image"], "vllm-kiln/far:latest")
        run("docker-buildx", "prune", "--builder=far", "--all", "--force")
        _, image = build(images, "far", *options, f"--cache-from=type=local,src={cache}")
    assert image["evidence"] == "static"
    assert "Compiling" not in last_log("far")
    assert re.search(r"importing cache manifest", last_log("far"))
