"""The real `cpu` image, rebuilt from its inputs on an empty engine by a process that has no network."""

import json
import sys

from support import other_engines
from support.devices import run_kiln
from support.registry import run

PATCH = "--- /dev/null\n+++ b/vllm/team.py\n@@ -0,0 +1 @@\n+FIXED = True\n"
NO_NETWORK = ("unshare", "--net")


def test_an_empty_site_adds_a_patch_rebuilds_and_tests(images, tmp_path):
    images.add("team", 'extends = "cpu"')
    run_kiln("export", "--inputs", "--images", images, "--device=team", "--out", tmp_path / "inputs.tar")

    (site := tmp_path / "site").mkdir()
    run("tar", "-xf", "../inputs.tar", "tool", "source", cwd=site)
    run(sys.executable, "-m", "venv", site / "kiln")
    run(*NO_NETWORK, "kiln/bin/pip", "install", "--no-index", "--find-links=tool", "vllm-kiln", cwd=site)
    (site / "source/images/team/fix.patch").write_text(PATCH)
    (site / "source/images/team/device.toml").write_text('extends = "cpu"\nvllm.patches = ["fix.patch"]')
    other_engines.install_docker()
    with other_engines.docker(containerd_store=True) as engine:
        empty = {**engine.variables, "KILN_CACHE_DIR": str(site / "cache"), "HF_HOME": str(site / "hub")}
        words = ("--offline=../inputs.tar", "--images=source/images", "--report=report.json")
        print(run_kiln(*words, command=[*NO_NETWORK, "kiln/bin/vllm-kiln"], env=empty, cwd=site))
        (image,) = json.loads((site / "report.json").read_text())["images"]
        docker = ("docker", "--host", engine.variables["DOCKER_HOST"], "run", "--rm", "--network=none")
        code = "from vllm.team import FIXED; print(FIXED)"
        assert run(*docker, "--entrypoint=python", image["image"], "-c", code).split()[-1] == "True"
    assert (image["evidence"], "Paris" in image["answer"]["text"]) == ("cpu", True)
