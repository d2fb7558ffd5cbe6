import json
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.devices import KILN, docker, run_kiln, run_python
from support.engine import (
    FILE_TREE,
    build,
    build_rendered,
    built_layers,
    kiln_images,
    never_built_patch,
    with_script,
)
from support.mirror import PASSWORD, wheel
from support.site import cache_folder

AWKWARD = {
    "QUOTES": "say \"hi\" 'there'",
    "DOLLAR": "$HOME ${X} `id`",
    "BACKSLASH": "a\\b\\",
    "BOUND": "pkg>=1 # é",
}


def with_step(images, name, command):
    template = f"{{% block before_user %}}\nRUN {command}\n{{% endblock %}}"
    images.add(name, 'extends = "fixture"\ntemplate = "step.j2"', {"step.j2": template})


def test_audit_alone_gives_static_evidence_and_smoke_is_skipped(first_build):
    _, image = first_build
    statuses = {check["name"]: check["status"] for check in image["checks"]}
    assert (image["evidence"], statuses["packages"], statuses["correctness"]) == (
        "static",
        "passed",
        "skipped",
    )
    assert docker("inspect", "--format={{.Id}}", image["image"]) == image["id"]


def test_unchanged_inputs_build_nothing(images, first_build):
    output, image = build(images, "fixture", "--no-smoke")
    assert (built_layers(output), image["id"], image["reused"]) == ([], first_build[1]["id"], True)


def test_mirror_password_and_ca_reach_no_layer_history_log_or_report(images, first_build, mirror, tmp_path):
    output, image = first_build
    docker("save", "--output", tmp_path / "image.tar", image["image"])
    logs = b"".join(log.read_bytes() for log in cache_folder("logs", "fixture").iterdir())
    everything = (tmp_path / "image.tar").read_bytes() + logs + json.dumps(image).encode()
    assert b"kiln_fixture_web" in everything
    for trace in (PASSWORD, mirror.host, mirror.ca.read_text().splitlines()[3]):
        assert trace.encode() not in everything
    assert PASSWORD not in output  # A warning there may name the mirror.


@pytest.mark.parametrize("engine", ["classic", "buildkit"])
def test_a_builder_gives_the_same_contents_from_the_dockerfile(images, first_build, engine):
    ours = first_build[1]["id"]
    output, image = build(images, "fixture", "--no-smoke", f"--engine={engine}")
    assert "Build the Dockerfile with" in output
    assert image["id"] != ours
    files = [set(run_python(name, FILE_TREE, user="0").splitlines()) for name in (ours, image["id"])]
    assert files[0] ^ files[1] == set()
    for key in ("Env", "User", "Entrypoint", "Healthcheck", "WorkingDir", "ExposedPorts"):
        one, other = docker("inspect", f"--format={{{{json .Config.{key}}}}}", ours, image["id"]).splitlines()
        assert one == other
    build(images, "fixture", "--no-smoke")  # The other tests start from the default build.


def test_changed_patch_rebuilds_only_from_its_layer_and_is_named(images):
    for _ in range(2):
        patch, seconds = never_built_patch()
        images.add("patched", 'extends = "fixture"\nvllm.patches = ["slow.patch"]', {"slow.patch": patch})
        output, image = build(images, "patched", "--no-smoke")
    assert built_layers(output) == ["patches", "plugin"]
    assert "(changed: slow.patch)" in output
    assert run_python(image["id"], "from vllm.timeouts import READ; print(READ)") == seconds


def test_own_packages_need_only_a_build(images):
    name, content = wheel("ours", "0.1", ["six"])
    images.add(
        "extras", f'extends = "fixture"\npython.packages = ["./wheels/{name}"]', {f"wheels/{name}": content}
    )
    _, image = build(images, "extras", "--no-smoke")
    assert (
        run_python(image["id"], "import six, ours, os; print(ours.VERSION, os.path.exists('/inputs'))")
        == "0.1 False"
    )


@pytest.mark.parametrize("engine", ["auto", "buildkit", pytest.param("classic", marks=pytest.mark.large)])
def test_values_arrive_intact(images, engine):
    escaped = {name: value.replace("$", "$$") for name, value in AWKWARD.items()}
    variables = "\n".join(f"{name} = {json.dumps(value)}" for name, value in escaped.items())
    images.add(
        f"text-{engine}",
        f'extends = "fixture"\ndescription = {json.dumps(AWKWARD["DOLLAR"])}\n[env]\n{variables}',
    )
    _, image = build(images, f"text-{engine}", "--no-smoke", f"--engine={engine}")
    config = json.loads(docker("inspect", "--format={{json .Config}}", image["id"]))
    assert {f"{name}={value}" for name, value in AWKWARD.items()} <= set(config["Env"])
    assert config["Labels"]["org.opencontainers.image.description"] == AWKWARD["DOLLAR"]


@pytest.mark.parametrize("add", [with_step, with_script])
def test_failed_step_shows_its_words_log_and_a_shell_and_others_go_on(images, add):
    add(images, "broken", "echo the reason is $((6 * 7)) && false")
    output, image = build(images, "broken,fixture", "--no-smoke", expect=4)
    assert "| the reason is 42" in output
    assert "the reason is 42" in Path(re.search(r"Log: (\S+)", output)[1]).read_text()
    assert (
        run_python(re.search(r"--entrypoint sh (\S+)", output)[1], "import vllm; print('there')") == "there"
    )
    assert image["evidence"] == "none"
    assert "static: the audit passed" in output


def test_audit_fails_an_image_whose_protected_package_was_touched(images):
    with_step(images, "touched", "echo '#' >> /opt/conda/lib/python3.12/site-packages/setuptools/dist.py")
    output, image = build(images, "touched", "--no-smoke", expect=4)
    assert "setuptools" in output
    assert image["evidence"] == "none"
    assert "vllm-kiln/touched:latest" not in kiln_images()


@pytest.mark.parametrize("add", [with_step, with_script])
def test_interrupt_exits_130_and_leaves_no_tag(images, add):
    add(images, "slow", "echo started $((6 * 7)) && sleep 60")
    command = [*KILN, "--images", images, "--device", "slow", "--no-smoke"]
    earlier = set(cache_folder("logs", "slow").iterdir())
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as tool:
        while tool.poll() is None:
            logs = set(cache_folder("logs", "slow").iterdir()) - earlier
            if any("started 42" in log.read_text() for log in logs):
                tool.send_signal(signal.SIGINT)
                break
            time.sleep(0.2)
        assert "Traceback" not in tool.stderr.read()
    assert tool.returncode == 130
    assert not [name for name in kiln_images() if name.startswith("vllm-kiln/slow:")]


def test_two_runs_at_once_build_each_layer_once(images):
    images.add("twice", f'extends = "fixture"\nenv.TWICE = "{time.time()}"')
    with ThreadPoolExecutor() as pool:
        outputs = list(
            pool.map(lambda _: run_kiln("--images", images, "--device", "twice", "--no-smoke"), range(2))
        )
    assert sorted(map(built_layers, outputs)) == [[], ["plugin"]]


@pytest.mark.parametrize("form", ["buildkit", pytest.param("classic", marks=pytest.mark.large)])
def test_plain_docker_build_accepts_a_rendered_context_even_with_no_lock_of_its_own(
    images, mirror, tmp_path, form
):
    images.add("plain", 'extends = "fixture"\npython.packages = ["six"]')
    run_kiln("render", "--images", images, "--device", "plain", "--engine", form, "--out", tmp_path)
    build_rendered(tmp_path / "plain", "vllm-kiln/test:plain", form)
    code = "import os, six, vllm, vllm_kiln_plugin; print(*filter(os.path.exists, ['/inputs', '/kiln-downloads']))"
    assert run_python("vllm-kiln/test:plain", code) == ""


def test_a_failing_block_names_its_template_and_line(images):
    template = "{% block before_user %}\nENV A=1\nRUN echo own words && exit 7\n{% endblock %}\n"
    folder = images.add("broken-block", 'extends = "fixture"\ntemplate = "team.j2"', {"team.j2": template})
    output, _ = build(images, "broken-block", "--no-smoke", expect=4)
    assert f"{folder}/team.j2, line 3: the block before_user failed:\n  | own words\n" in output
    assert "sha256:" not in output


def test_missing_image_is_not_pulled_when_pulls_are_off():
    assert "KILN_PULL=never" in run_kiln("smoke", "--image", "vllm-kiln/nonesuch:1", expect=3)


def test_a_size_budget_fails_the_build_and_the_report_weighs_each_layer(images, first_build):
    layers = {layer["name"]: layer["size"] for layer in first_build[1]["layers"]}
    assert list(layers) == ["base", "dependencies", "vllm", "patches", "plugin"]
    assert layers["base"] > 20 * layers["plugin"] > 0
    images.add("slim", 'extends = "fixture"\nsize_budget = "10 MB"')
    output, image = build(images, "slim", "--no-smoke", expect=4)
    assert ("its size_budget is 10 MB" in output, image["evidence"]) == (True, "none")
