import json

import pytest

from support.devices import DeviceFolder, docker, run_kiln, run_python
from support.engine import FIXTURE_DEVICE, FIXTURE_OS, READ_PATCH, build
from support.mirror import wheel
from support.registry import releases_of

PUSH = ("--no-smoke", "--accept-evidence=static", "--push")
PULLS = {"KILN_PULL": "missing"}  # From the registry on loopback, the only one that these builds name.

LOST_OS = FIXTURE_OS.replace("fixture-os", "lost-os")
DEVICE = FIXTURE_DEVICE.replace(FIXTURE_OS, LOST_OS)


def layers(image):
    return json.loads(docker("inspect", "--format={{json .RootFS.Layers}}", image))


@pytest.fixture
def build_release(tmp_path):
    """Builds the release, on an OS image whose name is gone afterwards."""

    def run(*options):
        folder = DeviceFolder(tmp_path / "release")
        folder.add("fixture", DEVICE)
        docker("tag", FIXTURE_OS, LOST_OS)
        try:
            return build(folder, "fixture", *options)[1]
        finally:
            docker("rmi", LOST_OS)

    return run


@pytest.fixture
def friday(tmp_path):
    """The same device in a fresh clone, whose OS image nobody has."""
    folder = DeviceFolder(tmp_path / "clone")

    def edit(more, files=None):
        device = DEVICE.replace('"stub" }', f'"stub"{more[0]} }}')
        folder.add("fixture", f"{device}    {more[1]}\n", files)
        return folder

    return edit


@pytest.mark.parametrize("engine", ["auto", pytest.param("classic", marks=pytest.mark.large)])
def test_only_the_patch_and_the_wheel_go_on_top_as_the_next_revision(
    build_release, friday, repo, relay, tmp_path, engine
):
    name = relay.via(repo)
    first = build_release(*PUSH, name)
    file, content = wheel("team-parser", "1.0")
    clone = friday(
        (', patches = ["slow.patch"]', f'python.packages = ["./{file}"]'),
        {"slow.patch": READ_PATCH.format(60), file: content},
    )
    relay.requests.clear()
    options = ("--from", f"{name}:fixture-latest", f"--engine={engine}", *PUSH, name)
    output, fixed = build(clone, "fixture", *options, env=PULLS)
    assert sum(size for _, _, size in relay.requests) < 2e6
    assert "The hotfix installs team-parser 1.0." in output
    assert layers(fixed["id"])[: len(layers(first["id"]))] == layers(first["id"])
    assert (
        run_python(fixed["id"], "import os, team_parser, vllm.timeouts as t; print(t.READ, os.getuid())")
        == "60 10001"
    )
    assert fixed["hotfix_of"] == first["id"]
    assert fixed["tags"][0] == "fixture-0.32.0-r2"
    assert releases_of(repo)["fixture-0.32.0-r1"] == first["digest"]
    run_kiln("verify", f"{name}:fixture-latest")


@pytest.mark.large
def test_a_hotfix_of_a_hotfix_replaces_its_patch(build_release, friday):
    release = build_release("--no-smoke")["image"]
    for seconds in (30, 45):
        clone = friday((', patches = ["slow.patch"]', ""), {"slow.patch": READ_PATCH.format(seconds)})
        release = build(clone, "fixture", "--from", release, "--no-smoke")[1]["image"]
    assert run_python(release, "from vllm.timeouts import READ; print(READ)") == "45"
    output, _ = build(friday(("", 'env.TZ = "UTC"')), "fixture", "--from", release, "--no-smoke", expect=4)
    assert "env.TZ, the patch slow, which it lacks" in output


def test_an_edited_script_is_refused_and_an_unchanged_one_is_not(images):
    text = 'extends = "fixture"\nsteps = [{ script = "setup.sh" }]\n'
    images.add("scripted", text, {"setup.sh": "echo one > /etc/note"})
    release = build(images, "scripted", "--no-smoke")[1]["image"]
    text += 'vllm.patches = ["slow.patch"]'
    images.add("scripted", text, {"slow.patch": READ_PATCH.format(60)})
    fixed = build(images, "scripted", "--from", release, "--no-smoke")[1]["image"]
    images.add("scripted", text, {"setup.sh": "echo two > /etc/note"})
    output, _ = build(images, "scripted", "--from", fixed, "--no-smoke", expect=4)
    assert "in: the step setup.sh." in " ".join(output.split())


def test_another_devices_release_is_refused(images, first_build):
    images.add("sibling", 'extends = "fixture"')
    output, _ = build(images, "sibling", "--from", first_build[1]["image"], "--no-smoke", expect=2)
    assert "is fixture for linux/" in output
