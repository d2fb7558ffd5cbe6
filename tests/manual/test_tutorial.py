"""The commands of docs/tutorial.md, run in order in one shell."""

import json
import re

from support.devices import CHECKOUT, CPU_VLLM
from support.manual import containers_of, replaced, run_steps, steps_of
from support.registry import releases_of


def test_the_tutorial_compares_releases_and_serves_a_patched_image(device, repo, local_server, tmp_path):
    steps = list(steps_of(CHECKOUT / "docs/tutorial.md"))
    substitutions = {
        "my-team": device,
        # The loopback registry of the `repo` fixture takes the place of the reader's.
        "docker run --detach --name tutorial-registry --publish 127.0.0.1:5000:5000 registry:2": "",
        "docker rm --force --volumes tutorial-registry": "",
        "127.0.0.1:5000/demo/vllm": repo,
        # Timing is for the benchmark, and tests/real/test_compared_release.py compares served models.
        "--html comparison.html": "--html comparison.html --no-weights",
        **local_server,
    }
    # Each must be used, so that a reworded page cannot make the test reach outside.
    assert [text for text in substitutions if text not in "".join(steps)] == []

    output_of = run_steps(replaced(steps, substitutions), tmp_path)

    assert "Evidence  cpu" in output_of("--device cpu")
    assert device in (tmp_path / "project/comparison.html").read_text()
    releases = releases_of(repo)
    digest = releases[f"{device}-latest"]
    assert releases == {f"{device}-{tag}": digest for tag in (f"{CPU_VLLM}-r1", CPU_VLLM, "latest")}
    assert f"{repo}@{digest}" in output_of("vllm-kiln verify")
    (patches,) = re.findall(r"Patches +(.*)", output_of("vllm-kiln verify"))
    assert "built-by" in patches
    assert "cpu-slot-mapping" not in patches  # The build skips it on this release.
    assert "Paris" in json.loads(output_of("/v1/completions"))["choices"][0]["text"]
    assert json.loads(output_of("/version")) == {"version": f"{CPU_VLLM}+cpu", "built_by": device}
    assert containers_of(device) == []
