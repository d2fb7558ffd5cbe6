"""Two releases of one device on real vLLM. The second has regressions that its smoke test would not show.

Speed and memory depend on the machine, so their regressions are in the benchmark.
"""

import json

import pytest

from support import seeded_regressions
from support.devices import docker, run_kiln
from support.registry import releases_of

pytestmark = pytest.mark.faults
SEEDED = ["metric", "route", "template", "attention", "tool-parser"]
PROMPTS = [
    {
        "custom_id": "chat",
        "url": "/v1/chat/completions",
        "body": {"messages": [{"role": "user", "content": "Hi"}]},
    },
    # It is larger than one variable can carry into the container, and the server ignores its `user`.
    {
        "custom_id": "text",
        "url": "/v1/completions",
        "body": {"prompt": "Our secret plan is", "user": "x" * 150_000},
    },
]


def test_a_worse_image_stays_a_candidate_until_its_changes_are_accepted(cpu_image, images, repo, tmp_path):
    report = tmp_path / "report.json"
    lines = [json.dumps({**entry, "body": {**entry["body"], "max_tokens": 8}}) for entry in PROMPTS]
    made = []

    def release(regressions, *words, expect=0):
        text, files = seeded_regressions.device_with(regressions, seeded_regressions.ONE_THREAD)
        gate = 'compare = { against = "latest", prompts = "prompts.jsonl" }'
        images.add("gated", text + gate, {**files, "prompts.jsonl": "\n".join(lines)})
        options = (
            "--no-smoke",
            "--accept-evidence=static",
            "--no-locked",
            "--push",
            repo,
            "--report",
            report,
        )
        try:
            return run_kiln("--images", images, "--device=gated", *options, *words, expect=expect)
        finally:
            made.append(json.loads(report.read_text())["images"][0])

    try:
        assert "This is the first release" in release([])
        release(SEEDED, "--html", tmp_path / "page.html", "--", "--dtype", "float32", expect=5)
    finally:
        docker("rmi", "--force", *(image["id"] for image in made), check=False)
    first, second = made
    (comparison,) = second["comparisons"]
    blocking = {f"{entry['kind']}/{entry['name']}" for entry in comparison["findings"] if entry["blocks"]}
    assert blocking >= {seeded_regressions.EXPECTED[name] for name in SEEDED}
    assert comparison["old"]["digest"] == first["digest"]
    assert len(comparison["measurements"]) == 6
    page = (tmp_path / "page.html").read_text()
    assert "vllm:num_requests_running" in page
    assert "secret plan" not in page  # The page of a pushed image shows its evidence as it was published.
    assert releases_of(repo)["gated-latest"] == first["digest"]

    promote = ("promote", f"{repo}@{second['digest']}", "--accept-evidence=static")
    assert "answers/prompt-tokens" in run_kiln(*promote, expect=6)
    run_kiln(*promote, *(f"--accept-change={name}=We meant it" for name in blocking))
    assert "We meant it" in run_kiln("verify", f"{repo}:gated-latest", "--report", report)
    assert releases_of(repo)["gated-latest"] == second["digest"]
    assert "secret plan" not in report.read_text()
