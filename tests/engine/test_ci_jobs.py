"""The commands of both services' jobs, in order. tests/real runs them to a release, on an image that serves."""

import json

import pytest
import yaml

from support.devices import run_kiln
from support.registry import PASSWORD, USER, key_pair
from support.workflows import run_github_job, run_script

# The stub cannot serve. With no card its smoke test is not tried, and evidence is `static`.
UNSERVED = """
extends = "fixture"
hardware = { name = "Fake card", card_nodes = ["/dev/fake{n}"] }
smoke.needs_card = true
"""


@pytest.fixture
def settings(images, secure_registry, tmp_path):
    images.add("unserved", UNSERVED)
    key, _ = key_pair(tmp_path / "keys")
    variables = {"KILN_REPO": secure_registry.new_repository(), "KILN_USERNAME": USER, "KILN_SIGN": "key"}
    secrets = {
        "KILN_PASSWORD": PASSWORD,
        "COSIGN_PRIVATE_KEY": key.read_text(),
        "COSIGN_PASSWORD": "key-Pa55word",
    }
    return variables | {"KILN_IMAGES": str(images), "KILN_DEVICES": "unserved"}, secrets


def check_outputs(build, card, promote):
    assert "unserved-0.32.0-candidate." in build
    assert "ok     Attach the evidence" in card
    assert "a release needs `device`" in promote


def test_github_jobs_find_each_others_work_and_stop_without_the_card(settings, tmp_path):
    context = {"github": {}, "vars": settings[0], "secrets": settings[1]}
    run_github_job("images.yml", "matrix", context, {"GITHUB_OUTPUT": str(tmp_path / "output")})
    (entry,) = json.loads((tmp_path / "output").read_text().removeprefix("matrix="))["include"]
    context |= {"inputs": {"entry": json.dumps(entry)}, "matrix": entry["builds"][0]}
    codes = {"build": 0, "card": 5, "promote": 6}
    check_outputs(*(run_github_job("device.yml", job, context, {}, code) for job, code in codes.items()))


@pytest.mark.large
def test_gitlab_jobs_do_the_same(settings, images):
    jobs = yaml.safe_load(run_kiln("matrix", "--images", images, "--device=unserved", "--format=gitlab"))
    scripts = ["\n".join(job["script"]) for job in jobs.values() if "script" in job]
    variables = settings[0] | settings[1]
    check_outputs(
        *(run_script(script, variables, code) for script, code in zip(scripts, (0, 5, 6), strict=True))
    )
