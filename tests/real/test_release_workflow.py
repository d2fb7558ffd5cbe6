"""The shipped workflows, job by job, on real vLLM. Only the accelerator is fake: a processor in a host tree."""

import json
import subprocess

import pytest

from support.devices import CPU_VLLM, docker, run_kiln, run_python
from support.engine import build
from support.fake_host import FakeHost
from support.registry import LOGIN, PASSWORD, USER, key_pair
from support.workflows import run_github_job

DEVICE = """
extends = "cpu"
env.KILN_PORTABLE = "1"
serve.portable = false
smoke.args = ["--dtype", "float32", "--kv-cache-memory-bytes", "500000000"]
hardware = { name = "Fake card", cpu_vendor = "Imaginary" }
"""
FIX = "--- /dev/null\n+++ b/vllm/friday.py\n@@ -0,0 +1 @@\n+FIXED = True\n"


@pytest.mark.large
def test_candidate_card_promotion_and_hotfix(images, secure_registry, tmp_path):
    images.add("carded", DEVICE)
    repo, (key, public) = secure_registry.new_repository(), key_pair(tmp_path / "keys")
    context = {
        "github": {},
        "vars": {
            "KILN_REPO": repo,
            "KILN_USERNAME": USER,
            "KILN_SIGN": "key",
            "KILN_IMAGES": images,
            "KILN_DEVICES": "carded",
        },
        "secrets": {
            "KILN_PASSWORD": PASSWORD,
            "COSIGN_PRIVATE_KEY": key.read_text(),
            "COSIGN_PASSWORD": "key-Pa55word",
        },
    }
    run_github_job("images.yml", "matrix", context, {"GITHUB_OUTPUT": str(tmp_path / "output")})
    (entry,) = json.loads((tmp_path / "output").read_text().removeprefix("matrix="))["include"]
    context |= {"inputs": {"entry": json.dumps(entry)}, "matrix": entry["builds"][0]}
    host = FakeHost(tmp_path / "host")
    with_card = {
        "KILN_HOST_ROOT": str(host.root),
        "KILN_CACHE_DIR": str(tmp_path / "card"),
        "KILN_STATE_HOME": str(tmp_path / "card-state"),
        "KILN_PULL": "missing",
    }
    no_engine = {"DOCKER_HOST": f"unix://{tmp_path}/absent", "KILN_STATE_HOME": str(tmp_path / "promoter")}
    try:
        run_github_job("device.yml", "build", context, {"KILN_HOST_ROOT": str(host.root)})
        assert "a release needs `device`" in run_github_job(
            "device.yml", "promote", context, no_engine, expect=6
        )
        docker("rmi", *docker("images", "--format={{.Repository}}:{{.Tag}}", "vllm-kiln/carded").split())
        host.add("/proc/cpuinfo", "vendor_id : Imaginary\nmodel name : Fake card\n")
        summary = {"GITHUB_STEP_SUMMARY": str(tmp_path / "summary.md")}
        assert "Pull " in run_github_job("device.yml", "card", context, with_card | summary)
        assert "Paris" in (tmp_path / "summary.md").read_text()
        assert f"carded-{CPU_VLLM}-r1" in run_github_job("device.yml", "promote", context, no_engine)
        verify = ("verify", f"{repo}:carded-latest", "--key", public, "--require=device", *LOGIN)
        assert "Fake card" in run_kiln(*verify, input=PASSWORD, env=no_engine)

        images.add("carded", f'{DEVICE}vllm.patches = ["friday.patch"]', {"friday.patch": FIX})
        options = ("--from", f"{repo}:carded-latest", "--push", repo, *LOGIN)
        _, fixed = build(images, "carded", *options, input=PASSWORD, env=with_card)
        assert (fixed["evidence"], fixed["tags"][0]) == ("device", f"carded-{CPU_VLLM}-r2")
        assert run_python(fixed["id"], "from vllm.friday import FIXED; print(FIXED)").endswith("True")
    finally:
        made = docker("images", "--quiet", "--filter=label=io.vllm-kiln.device=carded").split()
        for image in dict.fromkeys(made):
            subprocess.run(["docker", "rmi", "--force", image], capture_output=True)
