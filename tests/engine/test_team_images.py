"""A team's own files, projects, model and Dockerfile in a real engine, with the stub in vLLM's place."""

import json
import os
import re

import pytest

from support.devices import docker, run_kiln, run_python
from support.engine import FIXTURE_OS, READ_PATCH, build
from support.fake_hub import SERVABLE
from support.mirror import PASSWORD, project, wheel
from support.vendor_bases import saved_bytes
from vllm_kiln import Kiln

AWKWARD = 'it\'s "$HOME" `id` \\ é'
EVERYTHING = f"""
    extends = "fixture"
    python.packages = ["./parser"]
    serve = {{ model = "weights", start_scripts = ["start.sh"] }}
    labels = {{ "com.example.$team" = {json.dumps(AWKWARD)} }}
    files = {{ {json.dumps(f"/opt/{AWKWARD}/")} = "run.sh", "/etc/team" = "conf" }}
"""
FILES = {
    **{f"parser/{name}": text for name, text in project("team-parser").items()},
    **{f"weights/{name}": content for name, content in SERVABLE.items()},
    "run.sh": "echo ran",
    "conf/private": "hidden",
    "start.sh": "echo started\r\nexit 9\r\n",
}


def built_layers(output):
    return re.findall(r"^ok +Build (?:the )?(\S+)", output, re.MULTILINE)


@pytest.fixture(scope="module", autouse=True)
def build_tool(mirror):
    mirror.publish(wheel("small", "1.0"))
    settings = os.environ["KILN_CONFIG"]
    with open(settings, "a") as file:
        file.write(f'mirrors.python_packages.small = "{mirror.index}"\n')


@pytest.mark.parametrize("engine", ["buildkit", pytest.param("classic", marks=pytest.mark.large)])
def test_all_that_a_team_adds_arrives_and_the_model_survives_a_patch(images, engine):
    folder = images.add(name := f"whole-{engine}", EVERYTHING, FILES)
    (folder / "run.sh").chmod(0o755)
    (folder / "conf/private").chmod(0o600)
    output, image = build(
        images,
        name,
        "--no-smoke",
        f"--engine={engine}",
        "--no-cache" if engine == "classic" else "--no-locked",
    )
    assert built_layers(output)[-5:] == ["model-1", "patches", "packages", "files", "plugin"]
    code = f"""if True:
        import importlib.util, os, subprocess, team_parser
        print(subprocess.getoutput("sh /opt/*/run.sh"), os.access({f"/opt/{AWKWARD}/run.sh"!r}, os.X_OK))
        print(open("/etc/team/private").read(), *sorted(os.listdir("/opt/model")), importlib.util.find_spec("small"))
    """
    assert run_python(image["id"], code).split() == ["ran", "True", "hidden", *sorted(SERVABLE), "None"]
    assert (
        json.loads(docker("inspect", "--format={{json .Config.Labels}}", image["id"]))["com.example.$team"]
        == AWKWARD
    )
    assert docker("run", "--rm", "--network=none", image["id"], check=False) == "started"

    images.add(name, EVERYTHING + 'vllm.patches = ["a.patch"]', {"a.patch": READ_PATCH.format(9)})
    assert state_of(images, name) == "stale"
    output, patched = build(images, name, "--no-smoke", f"--engine={engine}")
    assert (built_layers(output), state_of(images, name)) == (
        ["packages", "files", "patches", "plugin"],
        "built",
    )
    found = Kiln(images).diff(image["image"], name)
    assert ([it.name for it in found.patches], found.packages, found.variables) == (["a"], [], [])
    (folder / "run.sh").write_text("edited")
    assert "differs" in build(images, name, "--no-smoke", "--from", patched["image"], expect=4)[0]


def state_of(images, name):
    return Kiln(images).states(name)[0][1].state


DOCKERFILE = """\
# syntax=docker/dockerfile:1
ARG BASE=absent
FROM ${BASE} AS ours
USER root
ARG GREETING
COPY . /context
RUN --mount=type=secret,id=token cat /run/secrets/token && echo "$GREETING $(wc -c < /run/secrets/token)" > /made
ENTRYPOINT ["theirs"]
FROM absent
"""


def test_their_dockerfile_gets_its_arguments_secrets_and_dockerignore(images, first_build, tmp_path):
    text = f"""
        extends = "fixture"
        vllm = {{ source = "base", patches = ["a.patch"] }}
        serve.start_scripts = []
        [base]
        dockerfile = "Dockerfile"
        target = "ours"
        build_args = {{ BASE = "{first_build[1]["image"]}", GREETING = "a $b" }}
        secrets = ["id=token,env=TEAM_KEY"]
    """
    files = {
        "Dockerfile": DOCKERFILE,
        ".dockerignore": "*\n!kept",
        "kept": "",
        ".env": PASSWORD,
        "a.patch": READ_PATCH.format(7),
    }
    images.add("theirs", text, files)
    assert "the variable TEAM_KEY is not set" in build(images, "theirs", "--no-smoke", expect=3)[0]
    output, image = build(images, "theirs", "--no-smoke", env={"TEAM_KEY": PASSWORD})
    assert built_layers(output)[0] == "Dockerfile"
    code = (
        "import os, vllm.timeouts as t; print(open('/made').read().strip(), t.READ, *os.listdir('/context'))"
    )
    assert run_python(image["id"], code) == f"a $b {len(PASSWORD)} 7 kept"
    assert PASSWORD.encode() not in saved_bytes(image["id"], tmp_path)
    assert built_layers(build(images, "theirs", "--no-smoke")[0]) == []
    images.add("theirs", text.replace('target = "ours"', ""))
    assert "Dockerfile needs absent" in build(images, "theirs", "--no-smoke", expect=3)[0]


def test_a_vllm_in_their_dockerfile_is_not_replaced_unasked(images, first_build):
    dockerfile = f"FROM {first_build[1]['image']}\nLABEL team=ours\n"
    images.add("undecided", 'extends = "fixture"\nbase.dockerfile = "Dockerfile"', {"Dockerfile": dockerfile})
    output, _ = build(images, "undecided", "--no-smoke", expect=2)
    assert 'write source = "base" and version = "0.32.0"' in " ".join(output.split())


def test_portable_mode_is_not_inherited_onto_a_base_for_a_gpu(images, first_build):
    images.add("portable", 'extends = "fixture"\nserve.portable = true')
    text = 'extends = "portable"\nbase.dockerfile = "Dockerfile"\nvllm.source = "base"'
    images.add("on-gpu", text, {"Dockerfile": f"FROM {first_build[1]['image']}\nENV CUDA_VERSION=13.0\n"})
    output, _ = build(images, "on-gpu", "--no-smoke", expect=2)
    assert "it sets CUDA_VERSION" in " ".join(output.split())


def test_an_image_with_no_vllm_gets_a_clear_error(images):
    assert f"{FIXTURE_OS} has no vLLM" in run_kiln("smoke", "--image", FIXTURE_OS, expect=2)


def test_a_published_image_is_compared_without_a_pull(images, first_build, repo):
    images.add("compared", 'extends = "fixture"\nenv.ADDED = "1"')
    _, image = build(images, "compared", "--no-smoke", "--push", repo)
    found = Kiln().diff(first_build[1]["image"], f"{repo}:{image['tags'][0]}")
    assert ([it.name for it in found.variables], found.packages, found.base) == (["ADDED"], [], None)
    assert (found.evidence, found.size["b_compressed"] < found.size["a"]) == (
        {"a": "static", "b": "static"},
        True,
    )
