"""A team's own files, projects, model and Dockerfile in a real engine, with the stub in vLLM's place."""

import json
import os

import pytest

from support.devices import docker, run_kiln, run_python
from support.engine import FIXTURE_OS, READ_PATCH, build, built_layers, never_built_patch
from support.fake_hub import SERVABLE
from support.mirror import PASSWORD, project, wheel
from support.site import this_site
from support.vendor_bases import saved_bytes
from vllm_kiln import Kiln
from vllm_kiln.building.team_base import build_team_base
from vllm_kiln.engine.builders import choose_builder
from vllm_kiln.engine.connecting import connect
from vllm_kiln.engine.traits import release_of
from vllm_kiln.errors import UnavailableError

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


@pytest.fixture(scope="module", autouse=True)
def build_tool(mirror):
    mirror.publish(wheel("small", "1.0"))
    settings = os.environ["KILN_CONFIG"]
    with open(settings, "a") as file:
        file.write(f'mirrors.python_packages.small = "{mirror.index}"\n')


@pytest.mark.parametrize("engine", ["auto", pytest.param("classic", marks=pytest.mark.large)])
def test_all_that_a_team_adds_arrives_and_the_model_survives_a_patch(images, engine):
    name = f"whole-{engine}"
    folder = images.add(name, EVERYTHING, FILES)
    (folder / "run.sh").chmod(0o755)
    (folder / "conf/private").chmod(0o600)
    _, image = build(images, name, "--no-smoke", f"--engine={engine}")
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

    images.add(name, EVERYTHING + 'vllm.patches = ["a.patch"]', {"a.patch": never_built_patch()[0]})
    assert state_of(images, name) == "stale"
    output, patched = build(images, name, "--no-smoke", f"--engine={engine}")
    assert state_of(images, name) == "built"
    if engine == "auto":
        assert "patches" in built_layers(output)
        assert "model-1" not in built_layers(output)
    found = Kiln(images).diff(image["image"], name)
    assert [patch.name for patch in found.patches] == ["a"]
    assert found.packages == []
    assert found.variables == []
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


ON_THEIR_BASE = 'extends = "fixture"\nvllm.source = "base"\n[base]\ndockerfile = "Dockerfile"\n'
BY_ARCHITECTURE = """\
ARG IMAGE
ARG BASE="${{IMAGE:-{parent}}}"
FROM absent.invalid/unused AS unused
RUN false
FROM $BASE AS on-amd64
FROM $BASE AS on-arm64
FROM on-${{TARGETARCH}}
COPY .venv /theirs/venv
COPY . /theirs/all
COPY --from=extra / /theirs/extra/
COPY --from=os /etc/debian_version /theirs/
"""


def team_base(images, name, engine):
    """Only the Dockerfile is built."""
    plan = Kiln(images).plan(name)
    builder = choose_builder(connect(this_site()), engine)
    return build_team_base(builder, plan, plan.inputs.team_dockerfile, no_cache=False)


@pytest.mark.parametrize("engine", ["buildkit", "classic"])
def test_the_base_follows_its_parent_its_files_and_its_named_contexts(images, first_build, engine):
    name = f"staged-{engine}"
    parent = f"{FIXTURE_OS}-{engine}"
    docker("tag", FIXTURE_OS, parent)
    text = f'{ON_THEIR_BASE}contexts = {{ extra = "extra", os = "docker-image://{FIXTURE_OS}" }}'
    files = {
        "Dockerfile": BY_ARCHITECTURE.format(parent=parent),
        ".dockerignore": "*\n!.venv\n!**/*.md\nreadme.md",
        ".venv/a": "one",
        "README.md": "",
        "extra/b": "one",
    }
    folder = images.add(name, text, files)

    def output_of(script):
        image = team_base(images, name, engine).id
        return docker("run", "--rm", "--pull=never", "--network=none", "--entrypoint=sh", image, "-c", script)

    assert output_of("ls -A /theirs/all").split() == [".venv", "README.md"]
    (folder / ".venv/a").write_text("two")
    (folder / "extra/b").write_text("new")
    assert output_of("cat /theirs/venv/a /theirs/extra/b") == "twonew"
    docker("tag", first_build[1]["id"], parent)
    assert output_of("ls /opt/kiln/device.json") == "/opt/kiln/device.json"


def test_an_optional_secret_is_used_when_it_is_there(images, monkeypatch):
    mount = "--mount=type=secret,id=key,required=false"
    dockerfile = f"FROM {FIXTURE_OS}\nRUN {mount} cat /run/secrets/key | wc -c > /length\n"
    images.add("optional", ON_THEIR_BASE + 'secrets = ["id=key,env=TEAM_KEY"]', {"Dockerfile": dockerfile})
    for value in ("", PASSWORD):
        monkeypatch.setenv("TEAM_KEY", value)
        image = team_base(images, "optional", "buildkit").id
        assert docker("run", "--rm", "--pull=never", image, "cat", "/length") == str(len(value))


@pytest.mark.parametrize(
    ("instruction", "message"),
    [
        ("RUN <<EOF\ntrue\nEOF", "Docker 23 or newer"),
        ("RUN --mount=type=cache,target=/a true", "It needs BuildKit or Podman"),
        ("COPY --link Dockerfile /", "Docker 23 or newer"),
        ("COPY --from=vllm_runtime / /extra", "contexts.vllm_runtime"),
    ],
)
def test_the_error_says_what_the_dockerfile_needs(images, instruction, message):
    images.add("needy", ON_THEIR_BASE, {"Dockerfile": f"FROM {FIXTURE_OS}\n{instruction}\n"})
    output, _ = build(images, "needy", "--no-smoke", "--engine=classic", expect=3, env={"KILN_PULL": "never"})
    assert message in " ".join(output.split())


def test_an_old_buildkit_is_not_given_a_here_document(images):
    dockerfile = f"# syntax=docker/dockerfile:1\nFROM {FIXTURE_OS}\nRUN <<EOF\necho made > /made\nEOF\n"
    images.add("here", ON_THEIR_BASE, {"Dockerfile": dockerfile})
    if release_of(connect(this_site()).traits.version) < (23, 0):
        with pytest.raises(UnavailableError, match=r"line 3: .* has a here-document"):
            team_base(images, "here", "buildkit")
    else:
        image = team_base(images, "here", "buildkit").id
        assert docker("run", "--rm", "--pull=never", image, "cat", "/made") == "made"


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
    device = (
        'extends = "fixture"\nenv.ADDED = "1"\nserve.args = ["--seed", "7"]\nfiles."/opt/team/" = "a.txt"'
    )
    images.add("compared", device, {"a.txt": "text"})
    _, image = build(images, "compared", "--no-smoke", "--push", repo)
    found = Kiln().diff(first_build[1]["image"], f"{repo}:{image['tags'][0]}")
    assert [variable.name for variable in found.variables] == ["ADDED"]
    assert found.packages == []
    assert found.base is None
    assert found.evidence == {"a": "static", "b": "static"}
    assert [setting.name for setting in found.settings] == ["files./opt/team/", "serve.args"]
    assert found.files[0].name == "/opt/team/a.txt"
    assert found.configuration == []
    assert found.not_compared == []
    assert found.size["b_compressed"] < found.size["a"]
