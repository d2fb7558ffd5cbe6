"""What the first release built, in the hands of today's tool."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.devices import CHECKOUT, DeviceFolder, docker, run_kiln, run_python
from support.engine import FIXTURE_DEVICE, READ_PATCH, build

RELEASE = "7c88a46"
SAMPLES = Path(__file__).parents[1] / "compat" / RELEASE


@pytest.fixture
def sample_image():
    name = docker("load", "--input", SAMPLES / "export.tar.gz").split()[-1]
    yield name
    docker("rmi", name)


def test_a_hotfix_reads_the_sample_base_and_names_only_the_real_difference(sample_image, tmp_path):
    images = DeviceFolder(tmp_path / "images")
    stored = json.loads((SAMPLES / "team.device.json").read_text())["spec"]["vllm"]["version"]
    images.add("cpu", f'extends = "cpu"\nvllm.version = "{stored}"\nenv.TEAM = "search"')
    output, _ = build(images, "cpu", "--from", sample_image, "--no-smoke", expect=4)
    assert f"differs from {sample_image} in: env.TEAM." in output


def test_an_image_that_its_own_code_built_is_audited_published_and_hotfixed(repo, tmp_path):
    (tmp_path / "old").mkdir()
    source = subprocess.run(["git", "archive", RELEASE], cwd=CHECKOUT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x"], input=source, cwd=tmp_path / "old", check=True)
    images = DeviceFolder(tmp_path / "images")
    images.add("veteran", device := FIXTURE_DEVICE.replace("reproducible = false", ""))  # A later key.
    old_tool = {"command": [sys.executable, "-m", "vllm_kiln"], "cwd": tmp_path / "old"}
    _, old = build(images, "veteran", "--no-smoke", **old_tool)
    push = ("--accept-evidence=static", "--report", tmp_path / "published.json")
    run_kiln("publish", "--images", images, "--device=veteran", "--repo", repo, *push)
    assert json.loads((tmp_path / "published.json").read_text())["images"][0]["id"] == old["id"]

    patched = device.replace('"stub" }', '"stub", patches = ["slow.patch"] }')
    images.add("veteran", patched, {"slow.patch": READ_PATCH.format(60)})
    options = ("--from", f"{repo}:veteran-latest", "--no-smoke", "--accept-evidence=static", "--push", repo)
    _, fixed = build(images, "veteran", *options, env={"KILN_PULL": "missing"})
    assert (fixed["hotfix_of"], fixed["tags"][0]) == (old["id"], "veteran-0.32.0-r2")
    assert run_python(fixed["id"], "from vllm.timeouts import READ; print(READ)") == "60"
    run_kiln("verify", f"{repo}:veteran-latest", **old_tool)
