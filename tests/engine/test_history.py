"""What earlier runs on this machine mean for the next one. The stub cannot serve, so evidence is `static`."""

import json
import signal
import subprocess
import sys

import pytest

from support.devices import CHECKOUT, KILN, DeviceFolder, docker, run_kiln
from support.engine import FIXTURE_DEVICE, build
from support.records import record
from support.registry import releases_of, run, tags_of
from support.site import this_site
from support.workflows import commit_all
from vllm_kiln import Evidence, Kiln, PublishError
from vllm_kiln.engine.connecting import connect
from vllm_kiln.evidence.records import now
from vllm_kiln.proving.history import History
from vllm_kiln.publishing.registry_tags import image_to_test

ACCEPT = "--accept-evidence=static"
HOLDS_A_CONTAINER_AND_A_TAG = """
import os, sys, time
from vllm_kiln._util.progress import Progress
from vllm_kiln.engine.connecting import connect
from vllm_kiln.engine.containers import created
from vllm_kiln.engine.launch import Launch
from vllm_kiln.engine.transfers import named
from vllm_kiln.site.site import open_site

engine = connect(open_site(os.environ, Progress()))
image = engine.find(sys.argv[1])
with created(engine, Launch(image.id, "test", ["600"], "sleep")) as container:
    with named(engine, image, f"vllm-kiln/test:{container.name}"):
        container.start()
        print(container.name, flush=True)
        time.sleep(600)
"""


def id_of(name):
    return docker("image", "inspect", "--format={{.Id}}", name, check=False)


def publish(images, device, repo, *options, **run_options):
    return run_kiln(
        "publish", "--images", images, "--device", device, "--repo", repo, *options, **run_options
    )


def test_wrong_answers_hold_every_way_out_until_they_are_waived(images, repo, another_machine):
    images.add("wrong", 'extends = "fixture"')
    _, image = build(images, "wrong", "--no-smoke", "--push", repo)
    History(this_site().cache).remember(
        record("cpu", fails=True, id=image["id"], device="wrong", model="odd", time=now())
    )

    output, held = build(images, "wrong", "--no-smoke", expect=5)
    assert ("wrong answers" in output, "wrong answers" in held["held"]) == (True, True)
    assert (id_of("vllm-kiln/wrong:latest"), id_of("vllm-kiln/wrong:held")) == ("", image["id"])
    publish(images, "wrong", repo, ACCEPT, expect=6)
    run_kiln("promote", f"{repo}@{image['digest']}", ACCEPT, expect=6)
    publish(
        images, "wrong", repo, ACCEPT, "--report", images.path / "report.json", env=another_machine, expect=6
    )
    assert releases_of(repo) == {}

    build(images, "wrong", "--no-smoke", "--waive", "Nobody serves it", "--push", repo, ACCEPT)
    assert (id_of("vllm-kiln/wrong:latest"), id_of("vllm-kiln/wrong:held")) == (image["id"], "")
    assert "Nobody serves it" in run_kiln("verify", f"{repo}:wrong-latest", env=another_machine)


def test_publish_follows_one_device_file_through_edits_reverts_and_a_killed_build(images, repo, tmp_path):
    def edit(value):
        images.add("team", f'extends = "fixture"\nenv.EDITION = "{value}"')

    edit("first")
    _, first = build(images, "team", "--no-smoke", "--push", repo, ACCEPT)
    edit("second")
    assert "have changed since" in publish(images, "team", repo, expect=6)
    export = ("export", "--images", images, "--device=team", ACCEPT, "--out", tmp_path / "team.tar")
    assert "have changed since" in run_kiln(*export, expect=6)
    _, second = build(images, "team", "--no-smoke", "--push", repo, ACCEPT)
    old_report = tmp_path / "old.json"
    old_report.write_text(json.dumps({"schema": 1, "images": [first]}))
    assert "have changed since" in publish(images, "team", f"{repo}-2", "--report", old_report, expect=6)
    with pytest.raises(PublishError, match="have changed since"):
        Kiln(images.path).publish(Evidence.model_validate(first), repo)

    other_project = DeviceFolder(tmp_path / "other")
    other_project.add("team", FIXTURE_DEVICE)
    assert "has not been built" in publish(other_project, "team", repo, expect=6)

    edit("first")
    build(images, "team", "--no-smoke", "--push", repo, "--forward-only")
    assert releases_of(repo)["team-latest"] == second["digest"]
    assert f"promote {repo}:team-0.32.0-r1" in publish(images, "team", repo)
    assert releases_of(repo)["team-latest"] == second["digest"]
    run_kiln("promote", f"{repo}:team-0.32.0-r1")
    assert releases_of(repo)["team-latest"] == releases_of(repo)["team-0.32.0"] == first["digest"]

    edit("third")
    report = images.path / "report.json"
    words = ["--images", images, "--device=team", "--no-smoke", "--report", report]
    with subprocess.Popen([*KILN, *words], stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("Build the") for line in process.stderr)
        process.kill()
    assert "interrupted" in publish(images, "team", repo, expect=6)
    assert "interrupted" in publish(images, "team", repo, "--report", report, expect=6)


@pytest.mark.large
def test_the_newer_commit_keeps_latest_and_a_revert_takes_it(first_build, repo, tmp_path):
    folder = DeviceFolder(tmp_path / "images")

    def commit(edition):
        folder.add("raced", f'{FIXTURE_DEVICE}\nenv.EDITION = "{edition}"')
        commit_all(folder.path)

    def release():
        return build(folder, "raced", "--no-smoke", "--engine=classic", "--push", repo, ACCEPT)[1]["digest"]

    commit("older")
    commit("newer")
    newer = release()
    assert json.loads(run_kiln("matrix", "--images", folder, "--device=raced", "--repo", repo)) == {
        "include": []
    }
    run("git", "checkout", "-q", "--force", "HEAD~1", cwd=folder.path)
    older = release()
    assert releases_of(repo)["raced-latest"] == newer
    run("git", "checkout", "-q", "--force", "-", cwd=folder.path)
    commit("older")
    assert release() == older
    assert releases_of(repo)["raced-latest"] == older


def test_a_new_scan_exception_is_no_changed_input(images, repo):
    images.add("excepted", 'extends = "fixture"')
    build(images, "excepted", "--no-smoke")
    exception = '{ id = "CVE-2026-1", reason = "Not reachable", expires = 2099-01-01 }'
    images.add("excepted", f'extends = "fixture"\nscan.exceptions = [{exception}]')
    assert "candidate" in publish(images, "excepted", repo)


def test_a_build_that_falls_short_is_neither_latest_nor_pushed(images, repo):
    images.add(
        "short", 'extends = "fixture"\nhardware = { name = "Fake card", card_nodes = ["/dev/fake{n}"] }'
    )
    output, _ = build(images, "short", "--require=device", "--push", repo, expect=5)
    assert "drop --require device" in output
    assert id_of("vllm-kiln/short:latest") == ""
    assert tags_of(repo) == {}


def test_smoke_pulls_what_a_tag_names_now(images, first_build, repo):
    images.add("newer", 'extends = "fixture"\nenv.EDITION = "newer"')
    _, newer = build(images, "newer", "--no-smoke", "--push", repo, ACCEPT)
    name = f"{repo}:prod"
    docker("tag", first_build[1]["id"], name)
    try:
        docker("push", name)
        run("crane", "tag", "--insecure", f"{repo}@{newer['digest']}", "prod")
        docker("rmi", newer["image"], "vllm-kiln/newer:latest")
        engine = connect(this_site(may_pull=True))
        assert image_to_test(engine, name, None).id == newer["id"]
    finally:
        docker("rmi", name, f"{repo}@{newer['digest']}", check=False)


def test_an_acceptance_stays_with_its_repository(images, repo, tmp_path, another_machine):
    report = images.path / "report.json"
    build(images, "fixture", "--no-smoke", "--push", repo, ACCEPT)
    assert json.loads(report.read_text())["images"][0]["accepted"]
    run_kiln(
        "export", "--image", f"{repo}:fixture-latest", "--out", tmp_path / "out.tar", env=another_machine
    )
    assert "by a flag" in run_kiln("verify", tmp_path / "out.tar")
    assert "a release needs `cpu`" in publish(
        images, "fixture", f"{repo}-2", "--report", report, env=another_machine
    )
    assert releases_of(f"{repo}-2") == {}


@pytest.mark.usefixtures("images")
def test_the_next_run_removes_a_killed_runs_server_and_tag(first_build):
    command = [sys.executable, "-c", HOLDS_A_CONTAINER_AND_A_TAG, first_build[1]["id"]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=CHECKOUT) as process:
        name = process.stdout.readline().strip()

        def left():
            run_kiln("smoke", "--image", "vllm-kiln/absent:1", expect=3)
            return bool(docker("ps", "-q", f"--filter=name={name}")), bool(id_of(f"vllm-kiln/test:{name}"))

        try:
            assert left() == (True, True)
        finally:
            process.send_signal(signal.SIGKILL)
    assert left() == (False, False)
