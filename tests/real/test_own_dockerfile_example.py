"""examples/own-dockerfile, step by step, with the tool installed from a wheel outside the checkout."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import uuid
from itertools import takewhile

import pytest

from support.containers import healthy, logs_of
from support.devices import CHECKOUT, docker, run_kiln, run_python
from support.site import this_site
from vllm_kiln import Kiln
from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.building.assembling import Assembly
from vllm_kiln.building.preparing import prepare, resolve_for_build
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.engine.builders import choose_builder
from vllm_kiln.engine.connecting import connect
from vllm_kiln.engine.loading import load_image
from vllm_kiln.planning.plan import plan_image

VENDOR, LEGACY = "vllm-kiln/test:vendor-vllm", "vllm-kiln/test:legacy"
# Each server then starts once, and is still held to the sharpest limits.
FLOAT32 = ("--", "--dtype", "float32")
VENDORS_ENTRYPOINT = 'ENTRYPOINT ["tini", "--", "vllm", "serve"]\n'
TEAM_CHECKS = {"team:capital", "team:our patch", "team:weather tool"}


def docker_build(tag, *words, text=None):
    command = [
        *choose_builder(connect(this_site()), "buildkit").command,
        "--quiet",
        "--network=host",
        f"--tag={tag}",
        *map(str, words),
    ]
    subprocess.run(command, input=text, text=True, check=True, env={**os.environ, "DOCKER_BUILDKIT": "1"})
    return tag


@pytest.fixture(scope="module")
def project(tmp_path_factory, smoke_model):
    folder = shutil.copytree(CHECKOUT / "examples/own-dockerfile", tmp_path_factory.mktemp("team") / "images")
    shutil.copytree(smoke_model.folder, folder / "legacy/model")
    text = (folder / "kept/device.toml").read_text().replace("registry.example/vendor/vllm:0.36.0", VENDOR)
    (folder / "kept/device.toml").write_text(
        text.replace("/etc/ssl/certs/ca-certificates.crt", authorities())
    )
    (folder.parent / "kiln.toml").write_text('images = "images"\nbuild_network = "host"\n')
    return folder.parent


def authorities():
    return this_site().ca_file or "/etc/ssl/certs/ca-certificates.crt"


@pytest.fixture(scope="module")
def vendor():
    """Real vLLM and torch as `cpu` has them before its patches and plugin, with no record of ours."""
    engine = connect(this_site())
    draft = plan_image(Catalog().load("cpu"), parse_platform(None))
    prepared = prepare(engine, resolve_for_build(engine, draft, locked=True), locked=True)
    assembly = Assembly(engine, prepared.plan, prepared.root)
    assembly.add(list(takewhile(lambda step: step.name != "patches", prepared.plan.steps)))
    below = f"vllm-kiln/test:unpatched-{assembly.image.digest[7:19]}"
    load_image(engine, assembly.image, below)
    yield docker_build(VENDOR, "-", text=f"FROM {below}\nRUN rm -rf /opt/kiln\n{VENDORS_ENTRYPOINT}")
    docker("rmi", VENDOR, below)


@pytest.fixture(scope="module")
def legacy(project, vendor):
    options = (f"--build-arg=VENDOR_IMAGE={vendor}", f"--secret=id=ca,src={authorities()}")
    # A new id, since a failure of an earlier run would hold the same image.
    yield docker_build(LEGACY, f"--label=run={uuid.uuid4()}", *options, project / "images/legacy")
    docker("rmi", LEGACY)


@pytest.fixture
def kiln(installed_tool, project):
    def run(verb, *words, expect=0):
        report = project / "report.json"
        options = {"command": [installed_tool], "cwd": project, "expect": expect}
        output = run_kiln(verb, "--report", report, *words, **options)
        return output, json.loads(report.read_text())["images"][0]

    return run


def having(status, image):
    return {check["name"] for check in image["checks"] if check["status"] == status}


def test_an_image_that_we_did_not_build_is_scored_and_its_clashes_are_shown(kiln, vendor):
    own_tests = CHECKOUT / "tests/support/live_server_tests.py"
    command = shlex.join([sys.executable, "-m", "pytest", "--noconftest", str(own_tests)])
    output, image = kiln("smoke", "--image", vendor, "--run", command, *FLOAT32)
    assert (image["evidence"], image["built_by_kiln"], "correctness" in having("passed", image)) == (
        "cpu",
        False,
        True,
    )
    assert ("needs triton" in output, "requirements" in having("skipped", image)) == (True, True)
    assert having("passed", image) >= {"entrypoint", "known-answers", "team-run", "shutdown"}
    assert "with the portable kernels" in output


@pytest.mark.faults
def test_a_move_that_forgets_the_old_images_parser_is_found_with_no_weights(
    vendor, cpu_image, smoke_model, tmp_path
):
    flags = '["/models/old", "--port", "80", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]'
    old = docker_build("vllm-kiln/test:with-parser", "-", text=f"FROM {vendor}\nCMD {flags}\n")
    model = shutil.copytree(
        smoke_model.folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    try:
        comparison = Kiln().compare(old, cpu_image, model=model)
    finally:
        docker("rmi", old)
    assert comparison.old.serve_flags[:3] == ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    assert not comparison.served
    assert "parsing/tool-call" in [finding.full_name for finding in comparison.blocking]


@pytest.mark.faults
@pytest.mark.parametrize(
    "entrypoint",
    [
        '["/opt/team/absent.sh"]',
        '["tini", "--", "/opt/team/absent.sh"]',
        "exec /opt/team/absent.sh --port 80",
    ],
)
def test_an_image_whose_entrypoint_is_missing_fails(kiln, vendor, entrypoint):
    broken = docker_build(
        "vllm-kiln/test:no-entrypoint", "-", text=f"FROM {vendor}\nENTRYPOINT {entrypoint}\n"
    )
    try:
        output, image = kiln("smoke", "--image", broken, expect=5)
    finally:
        docker("rmi", broken)
    assert having("failed", image) == {"entrypoint"}
    assert "/opt/team/absent.sh" in output


@pytest.mark.large
def test_step_one_tests_their_image_and_leaves_it_as_it_is(kiln, legacy, repo):
    before = docker("inspect", "--format={{.Id}}", legacy)
    docker("tag", legacy, name := f"{repo}:search-latest")
    try:
        docker("push", name)
        words = ("--image", name, "--model=/models/smol", "--checks=images/checks.toml", "--attach")
        output, image = kiln(
            "smoke", *words, *FLOAT32, "--enable-auto-tool-choice", "--tool-call-parser=hermes"
        )
    finally:
        docker("rmi", name)
    assert (image["evidence"], image["id"], image["built_by_kiln"]) == ("cpu", before, False)
    assert having("passed", image) >= {
        "vllm",
        "overlaps",
        "entrypoint",
        "platform",
        "correctness",
        *TEAM_CHECKS,
    }
    assert having("skipped", image) >= {"packages", "protected", "plugin", "settings", "healthcheck"}
    assert run_python(legacy, "import importlib.util as u; print(u.find_spec('vllm_kiln_plugin'))") == "None"
    output, verified = kiln("verify", name, "--require=cpu")
    assert (verified["built_by_kiln"], "not by vllm-kiln" in output) == (False, True)
    assert "did not build" in run_kiln("promote", name, expect=6)


@pytest.mark.large
@pytest.mark.parametrize(
    ("damage", "check"),
    [
        ("truncate --size=1000000 /models/smol/model.safetensors", "health"),
        (
            "sed -i 's/^class GPT2Attention/class GPT2Attention(/' $VLLM/model_executor/models/gpt2.py",
            "health",
        ),
        (
            "sed -i 's/self.head_dim\\*\\*-0.5/self.head_dim**-0.3/' $VLLM/model_executor/models/gpt2.py",
            "correctness",
        ),
    ],
)
def test_step_one_fails_an_image_with_a_broken_model_file(kiln, legacy, damage, check):
    text = f"FROM {legacy}\nRUN VLLM=$(echo /opt/conda/lib/python3.??/site-packages/vllm) && {damage}\n"
    broken = docker_build("vllm-kiln/test:broken", "-", text=text)
    model = "/models/smol" if "smol" in damage else "distilbert/distilgpt2"
    try:
        _, image = kiln("smoke", "--image", broken, "--model", model, *FLOAT32, expect=5)
    finally:
        docker("rmi", broken)
    assert having("failed", image) == {check}


@pytest.mark.large
def test_step_two_keeps_their_dockerfile_and_publishes(kiln, legacy, repo):
    _, image = kiln("build", "--device=kept", "--push", repo, *FLOAT32)
    assert (image["evidence"], "kept-latest" in image["tags"]) == ("cpu", True)
    assert having("passed", image) >= {"correctness", "protected", "source-patches", *TEAM_CHECKS}
    assert run_python(image["id"], "import humanize; print(humanize.__version__)") == "4.12.1"


def test_step_three_needs_no_dockerfile_and_serves_with_no_network(kiln, cpu_build, installed_tool, project):
    _, image = kiln("build", "--device=moved", *FLOAT32)
    assert (image["evidence"], image["model"]) == ("cpu", "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert having("passed", image) >= {
        "correctness",
        "known-answers",
        "tool-calls",
        "patched-files",
        "shutdown",
        "healthcheck",
        *TEAM_CHECKS,
    }
    names = [layer["name"] for layer in image["layers"]]
    assert names == ["base", "dependencies", "vllm", "model-1", "packages", "files", "patches", "plugin"]
    assert [it["size"] for it in image["layers"][:3]] == [it["size"] for it in cpu_build[1]["layers"][:3]]
    listed = json.loads(run_kiln("list", "--json", command=[installed_tool], cwd=project))
    assert [it["name"] for it in listed[:2]] == ["kept", "moved"]
    assert listed[1]["state"] == "proved"

    with healthy("--network=none", image["image"]) as server:
        ask = (
            "import urllib.request as r; print(r.urlopen('http://127.0.0.1:8000/v1/models').read().decode())"
        )
        assert json.loads(docker("exec", server, "python", "-c", ask))["data"][0]["id"] == image["model"]
        assert "Starting search-" in logs_of(server)
        docker("stop", server)
        assert docker("inspect", "--format={{.State.ExitCode}}", server) == "0"
