"""The real `cpu` image, from its build to its export."""

import json
import re

import requests

from support.devices import docker, run_kiln
from support.engine import build
from support.ports import free_port
from support.registry import releases_of, run
from support.site import this_site
from vllm_kiln.downloads.models import fetch_model

PATCH = "--- /dev/null\n+++ b/vllm/team.py\n@@ -0,0 +1 @@\n+FIXED = True\n"
PULLS = {"KILN_PULL": "missing"}  # From the registry on loopback, the only one that a hotfix names.


def test_build_smoke_publish_serve_hotfix_and_export(engine, images, repo, tmp_path):
    images.add("team", 'extends = "cpu"')
    _, first = build(images, "team", "--push", repo)
    assert (first["evidence"], first["tags"][-1]) == ("cpu", "team-latest")
    assert "Paris" in first["answer"]["text"]
    assert 1.3e9 < first["size"] < 1.8e9  # Compressed, it is a third of that.
    run_kiln("verify", f"{repo}:team-latest", "--require=cpu")

    port, model = free_port(), fetch_model(first["model"], this_site()).folder
    words = ("--images", images, "--device", "team")
    output = run_kiln("serve", *words, "--model", model, "--port", port, "--", "--max-model-len=256")
    try:
        body = {"model": model.name, "prompt": "The capital of France is", "max_tokens": 5, "temperature": 0}
        assert (
            "Paris" in requests.post(f"http://127.0.0.1:{port}/v1/completions", json=body, timeout=120).text
        )
    finally:
        docker("rm", "--force", re.search(r" stop (\S+)", output)[1])

    docker("rmi", "--force", first["id"])
    images.add("team", 'extends = "cpu"\nvllm.patches = ["fix.patch"]', {"fix.patch": PATCH})
    options = ("--from", f"{repo}:team-latest", "--no-smoke", "--accept-evidence=static", "--push", repo)
    output, fixed = build(images, "team", *options, env=PULLS)
    assert f"Pull {repo}@{first['digest']}" in output
    assert fixed["tags"][0].endswith("-r2")
    assert releases_of(repo)["team-latest"] == fixed["digest"]
    run_kiln("verify", f"{repo}:team-latest")

    run_kiln("export", *words, "--accept-evidence=static", "--out", tmp_path / "team.tar")
    run_kiln("verify", tmp_path / "team.tar")
    docker("rmi", "--force", fixed["id"])
    docker("load", "--input", tmp_path / "team.tar")
    name = json.loads(run("tar", "-xOf", tmp_path / "team.tar", "vllm-kiln.json"))["image"]
    assert docker("inspect", "--format={{.Id}}", name) == fixed["id"]
    (tmp_path / "team.tar").unlink()
