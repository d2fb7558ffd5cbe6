"""The commands of each guide, run in order in one shell, on real images.

A smoke test takes a minute, and the tutorial's test runs the builds whole. So here a build stops after its audit.
"""

import re

import pytest
import yaml

from support.devices import CHECKOUT, CPU_VLLM
from support.manual import replaced, run_steps, steps_of
from support.registry import releases_of
from vllm_kiln import Kiln

GUIDES = CHECKOUT / "docs/guides"
TEAM = "vllm-kiln init team\n"
# `init` switches the comparison on, which takes minutes for each release.
UNGATED_TEAM = f"{TEAM}echo 'extends = \"cpu\"' > my-images/team/device.toml\n"


def without_smoke_tests(step):
    step = re.sub(r"vllm-kiln build\b", r"\g<0> --no-smoke", step)
    return re.sub(r"--push\b|vllm-kiln publish\b", _accepting_the_audit, step)


def _accepting_the_audit(found):
    accept = "--accept-evidence static"
    return f"{accept} --push" if found[0] == "--push" else f"{found[0]} {accept}"


@pytest.fixture(scope="module")
def cpu_image():
    return Kiln().build("cpu", locked=True, no_smoke=True).image


@pytest.fixture
def follow(cpu_image, device, repo, local_server, tmp_path):
    def run(guide, before="", shown_device="team"):
        """The test's own device takes the place of `shown_device`, so that its containers are removed."""
        steps = [f"git init --quiet\n{before}", *steps_of(GUIDES / guide)]
        steps = [step.replace(f"--device {shown_device}", "--device team") for step in steps]
        steps = [re.sub(r"\bteam\b", device, without_smoke_tests(step)) for step in steps]
        return run_steps(replaced(steps, local_server), tmp_path, REPO=repo)

    return run


def test_every_guide_with_commands_has_a_test():
    with_commands = {page.stem for page in GUIDES.glob("*.md") if list(steps_of(page))}
    assert with_commands == {name.removeprefix("test_guide_") for name in globals() if "test_guide_" in name}


def test_guide_describe(follow):
    output_of = follow("describe.md")
    assert "+ humanize" in output_of("vllm-kiln diff")
    assert re.search(r"Asia/Shanghai.*chat\.toml", output_of("vllm-kiln show"))


def test_guide_patch(follow):
    output_of = follow("patch.md", TEAM)
    assert "http://127.0.0.1:" in output_of("--build")
    assert output_of("vllm-kiln shell") == "False\n"
    assert re.search(r"ok +log-requests", output_of("patches check"))


def test_guide_upgrade(follow, tmp_path):
    follow("upgrade.md", TEAM)
    assert CPU_VLLM in (tmp_path / "project/report.md").read_text()


def test_guide_dockerfile(follow, tmp_path):
    follow("dockerfile.md")
    assert "--mount=" in (tmp_path / "project/rendered/cpu/Dockerfile").read_text()


def test_guide_test(follow, tmp_path):
    follow("test.md")
    page = (tmp_path / "project/result.html").read_text()
    assert "team:capital" in page
    assert "team-run" in page


def test_guide_accelerators(follow):
    output_of = follow("accelerators.md", TEAM)
    assert "acme/vllm:1.0" in output_of("--dry-run")


def test_guide_publish(follow, device, repo):
    # The hotfix pulls its release from the test's registry. The engine already has every other image.
    output_of = follow("publish.md", f"export KILN_PULL=missing\n{UNGATED_TEAM}")
    releases = releases_of(repo)
    assert f"{device}-latest moved from r2 to r1" in output_of("vllm-kiln releases")
    assert releases[f"{device}-latest"] == releases[f"{device}-{CPU_VLLM}-r1"]


def test_guide_ci(follow, tmp_path):
    output_of = follow("ci.md")
    assert (tmp_path / "project/.github/workflows/images.yml").exists()
    assert [entry["device"] for entry in yaml.safe_load(output_of("matrix"))["include"]] == ["search"]


def test_guide_serve(follow, tmp_path):
    output_of = follow("serve.md", f"{TEAM}vllm-kiln build --device team\n", shown_device="cpu")
    assert "http://127.0.0.1:" in output_of("--max-model-len 512")
    objects = yaml.safe_load_all((tmp_path / "project/chat.yaml").read_text())
    (deployment,) = (entry for entry in objects if entry["kind"] == "Deployment")
    assert deployment["spec"]["replicas"] == 2
