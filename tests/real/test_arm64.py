"""`cpu` for arm64 under Debian's QEMU, released together with its twin for amd64."""

import json
import subprocess
from pathlib import Path

import pytest
import tomlkit

from support.devices import CHECKOUT, docker, run_kiln
from support.engine import build
from support.registry import run, tags_of
from support.site import this_site
from vllm_kiln.engine.os_image import unpack_debian_packages

pytestmark = pytest.mark.large

HANDLERS = Path("/proc/sys/fs/binfmt_misc")
PLATFORMS = ["linux/amd64", "linux/arm64"]
# Emulated arithmetic is hundreds of times slower, and bfloat16's is slower still.
SMALL = ["--dtype=float32", "--max-model-len=96", "--max-num-batched-tokens=32", "--max-num-seqs=4"]


@pytest.fixture
def emulator(tmp_path):
    """The kernel's own handler for arm64 programs or, as root, one that lasts for this test."""
    handler = HANDLERS / "qemu-aarch64"
    if not (HANDLERS / "register").exists():
        run("mount", "-t", "binfmt_misc", "binfmt_misc", HANDLERS)
    if handler.exists():
        yield
        return
    unpack_debian_packages(["qemu-user-static"], root := tmp_path / "qemu", "", this_site())
    rule = (root / "usr/lib/binfmt.d/qemu-aarch64.conf").read_text().strip()
    (HANDLERS / "register").write_text(rule.replace(":/usr/", f":{root}/usr/"))
    yield
    handler.write_text("-1")


def cpu_with_torch_from_the_index():
    """Mirrors of conda-forge seldom have arm64's PyTorch. The index's own is free of CUDA up to 2.10."""
    device = tomlkit.parse((CHECKOUT / "images/cpu/device.toml").read_text())
    del device["size_budget"]
    device["base"]["conda"] = ["python 3.12.*", "setuptools", "pip"]
    device["vllm"]["version"] = "0.26.0"
    device["python"].update(packages=["numba", "torch==2.10.0", "torchvision==0.25.0"], protected=[])
    # An ARMv8.2 core, like those of Ascend's hosts. QEMU's default has features that are very slow to emulate.
    device["env"] = {"QEMU_CPU": "neoverse-n1"}
    return tomlkit.dumps(device)


@pytest.mark.usefixtures("emulator")
def test_an_emulated_image_answers_rightly_and_is_released_with_the_native_one(images, repo):
    devices = {
        "linux/arm64": cpu_with_torch_from_the_index(),
        "linux/amd64": 'extends = "cpu"\nvllm.version = "0.26.0"\n',
    }
    built = {}
    try:
        for platform, device in devices.items():
            images.add("twin", f"{device}\n[publish]\nplatforms = {json.dumps(PLATFORMS)}\n")
            options = ("--platform", platform, "--timeout=5400", "--push", repo, "--candidate")
            output, built[platform] = build(images, "twin", *options, "--", *SMALL)
            print(output)
            assert built[platform]["evidence"] == "cpu"
            assert "Paris" in built[platform]["answer"]["text"]
            assert built[platform]["emulated"] == ("Emulated" in output) == (platform == "linux/arm64")
    finally:
        listed = docker("images", "--format={{.Repository}}:{{.Tag}}", "vllm-kiln/twin").split()
        subprocess.run(["docker", "rmi", *listed], capture_output=True)

    candidates = [f"{repo}@{image['digest']}" for image in built.values()]
    assert "linux/amd64" in run_kiln("promote", candidates[0], expect=6)
    run_kiln("promote", *candidates)
    assert "twin-0.26.0-r1" in tags_of(repo)
    index = json.loads(run("crane", "manifest", f"{repo}:twin-latest"))
    assert sorted(it["platform"]["architecture"] for it in index["manifests"]) == ["amd64", "arm64"]
    print(output := run_kiln("verify", f"{repo}:twin-latest", "--require=cpu"))
    assert (output.count("Emulated"), [it in output for it in PLATFORMS]) == (1, [True, True])
