"""What each release built, in the hands of today's tool."""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from support.devices import CHECKOUT, DeviceFolder, docker, run_kiln, run_python
from support.engine import FIXTURE_DEVICE, READ_PATCH, build

COMPAT = Path(__file__).parents[1] / "compat"
RELEASES = sorted(path.parent.name for path in COMPAT.glob("*/interface.txt"))
# The stub cannot serve. On a host that lacks a CPU flag of the device, `smoke` stops after the audit.
ABSENT_FLAG = 'hardware.cpu_flags = ["absent_flag"]'


@pytest.fixture
def sample_image(release):
    name = docker("load", "--input", COMPAT / release / "export.tar.gz").split()[-1]
    yield name
    docker("rmi", name)


@pytest.fixture
def old_tool(release, tmp_path):
    """The options of `run_kiln` that run the release's own code, taken from git."""
    folder = tmp_path / "old"
    folder.mkdir()
    source = subprocess.run(["git", "archive", release], cwd=CHECKOUT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x"], input=source, cwd=folder, check=True)
    return {"command": [sys.executable, "-m", "vllm_kiln"], "cwd": folder}


@pytest.mark.parametrize("release", RELEASES)
def test_a_hotfix_reads_the_sample_base_and_names_only_the_real_difference(release, sample_image, tmp_path):
    with tarfile.open(COMPAT / release / "export.tar.gz") as archive:
        version = json.load(archive.extractfile("evidence.json"))["vllm_version"]
    images = DeviceFolder(tmp_path / "images")
    images.add("cpu", f'extends = "cpu"\nvllm.version = "{version}"\nenv.TEAM = "search"')
    output, _ = build(images, "cpu", "--from", sample_image, "--no-smoke", expect=4)
    assert f"differs from {sample_image} in: env.TEAM." in output


@pytest.mark.parametrize("release", RELEASES)
def test_an_image_that_its_own_code_built_is_tested_published_and_hotfixed(release, old_tool, repo, tmp_path):
    device = f"{FIXTURE_DEVICE}    {ABSENT_FLAG}"
    images = DeviceFolder(tmp_path / "images")
    images.add("veteran", device)
    _, old = build(images, "veteran", "--no-smoke", **old_tool)

    report = tmp_path / "tested.json"
    output = run_kiln("smoke", "--image", old["image"], "--report", report, expect=5)
    assert "passed the audit" in output
    push = ("--repo", repo, "--accept-evidence=static", "--report", report)
    run_kiln("publish", "--images", images, "--device=veteran", *push)
    (published,) = json.loads(report.read_text())["images"]
    assert published["id"] == old["id"]
    assert "veteran-0.32.0-r1" in published["tags"]

    patched = device.replace('"stub" }', '"stub", patches = ["slow.patch"] }')
    images.add("veteran", patched, {"slow.patch": READ_PATCH.format(60)})
    options = ("--from", f"{repo}:veteran-latest", "--no-smoke", "--accept-evidence=static", "--push", repo)
    _, fixed = build(images, "veteran", *options, env={"KILN_PULL": "missing"})
    assert fixed["hotfix_of"] == old["id"]
    assert fixed["tags"][0] == "veteran-0.32.0-r2"
    assert run_python(fixed["id"], "from vllm.timeouts import READ; print(READ)") == "60"
    run_kiln("verify", f"{repo}:veteran-latest", **old_tool)


@pytest.mark.parametrize("release", [name for name in RELEASES if name != "7c88a46"])
def test_an_archive_of_inputs_that_its_own_code_wrote_builds(old_tool, tmp_path):
    images = DeviceFolder(tmp_path / "images")
    images.add("veteran", FIXTURE_DEVICE)
    archive = tmp_path / "inputs.tar"
    run_kiln("export", "--inputs", "--images", images, "--device=veteran", "--out", archive, **old_tool)

    report = tmp_path / "report.json"
    run_kiln(
        "--offline", archive, "--no-smoke", "--report", report, env={"KILN_CACHE_DIR": f"{tmp_path}/cache"}
    )
    (built,) = json.loads(report.read_text())["images"]
    assert built["evidence"] == "static"
