"""What each CI job may do, and the login, engine and disk that it gets. Programs that reach outside only echo."""

import json
import os
import re
import sys
import tarfile
from pathlib import Path

import pytest
import yaml
from packaging.version import Version

from support.devices import CHECKOUT
from support.workflows import RUNNERS, WORKFLOWS, read_workflow, run_github_job, run_script

INSTALLER = CHECKOUT / ".ci/install-scanners"
PUBLISHING = {"contents": "read", "packages": "write", "id-token": "write"}
SIGSTORE = {"SIGSTORE_ID_TOKEN": {"aud": "sigstore"}}


@pytest.fixture
def programs(tmp_path):
    def put(**scripts):
        for name, script in scripts.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
        return {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path)}

    return put


def test_only_the_jobs_that_publish_or_propose_may_write():
    granted = {}
    for file in WORKFLOWS.iterdir():
        workflow = read_workflow(file.name)
        for name, job in workflow["jobs"].items():
            granted[f"{file.stem} {name}"] = job.get("permissions", workflow["permissions"])
    scanning = PUBLISHING | {"security-events": "write", "actions": "read"}
    assert [granted.pop(name) for name in ("images device", "device build", "device promote")] == [
        scanning
    ] * 3
    assert granted.pop("device card") == PUBLISHING
    assert granted.pop("upgrade propose") == {"contents": "write", "pull-requests": "write"}
    assert granted.pop("images matrix") == {"contents": "read", "packages": "read"}
    assert list(granted.values()) == [{"contents": "read"}] * 7


@pytest.mark.parametrize("job", ["build", "card", "promote"])
def test_the_installed_cosign_knows_our_flags(job):
    """They need cosign 3.0.4. The installer's 4.1.1 is the first whose default is that new."""
    actions = dict(
        step["uses"].split("@")
        for step in read_workflow("device.yml")["jobs"][job]["steps"]
        if "uses" in step
    )
    assert Version(actions["sigstore/cosign-installer"]) >= Version("4.1.1")


@pytest.mark.parametrize("job", ["build", "card", "promote"])
@pytest.mark.parametrize(
    ("repo", "user", "password", "login"),
    [
        ("ghcr.io/team/vllm", "", "", "--username octocat --password-stdin <job-token>"),
        ("ghcr.io/team/vllm", "robot", "own", "--username robot --password-stdin <own>"),
        ("ghcr.io.example/vllm", "robot", "", "--username robot --password-stdin <>"),
    ],
)
def test_githubs_token_goes_to_ghcr_alone(programs, job, repo, user, password, login):
    machine = programs(python3='echo "$* <$(cat)>$JOB_TOKEN"') | {"GITHUB_ACTOR": "octocat"}
    context = {
        "github": {"token": "job-token"},
        "vars": {"KILN_REPO": repo, "KILN_USERNAME": user},
        "secrets": {"KILN_PASSWORD": password},
        "inputs": {"entry": json.dumps({"device": "cpu", "candidates": "tag", "disk_gb": 7})},
        "matrix": {},
    }
    assert run_github_job("device.yml", job, context, machine).endswith(f" {login}\n")


@pytest.mark.parametrize(
    ("runner", "needed", "before", "after", "deletes", "code"),
    [
        ("github-hosted", 7, 14, 39, False, 0),
        ("github-hosted", 30, 14, 39, True, 0),
        ("github-hosted", 40, 14, 39, True, 3),
        ("self-hosted", 40, 1, 1, False, 0),
    ],
)
def test_a_hosted_runner_makes_room_or_stops(
    programs, tmp_path, runner, needed, before, after, deletes, code
):
    free = f'if [ -e "$HOME/deleted" ]; then echo {after * 10**9}; else echo {before * 10**9}; fi'
    machine = programs(sudo='touch "$HOME/deleted"', df=f"echo Avail; {free}")
    output = run_script(f".ci/make-room {needed}", machine | {"RUNNER_ENVIRONMENT": runner}, code)
    assert (tmp_path / "deleted").exists() == deletes
    assert ("needs about 40 GB of disk, and the runner has 39 GB" in output) == bool(code)


@pytest.mark.parametrize(
    ("file", "job"),
    [
        ("tests.yml", "tests"),
        ("weekly.yml", "all"),
        ("weekly.yml", "engines"),
        ("device.yml", "build"),
        ("device.yml", "card"),
        ("upgrade.yml", "upgrade"),
    ],
)
def test_a_job_that_holds_images_makes_room_first(file, job):
    commands = [step["run"] for step in read_workflow(file)["jobs"][job]["steps"] if "run" in step]
    assert commands[0].startswith(".ci/make-room ")


def test_gitlab_jobs_that_sign_get_a_token_that_lasts(kiln):
    child = yaml.safe_load(kiln("matrix", "--device=cuda", "--format=gitlab").out)
    assert [job["extends"] for job in child.values() if "script" in job] == [".kiln"] * 3
    assert (child[".kiln"]["id_tokens"], child[".kiln"]["timeout"]) == (SIGSTORE, "3h")
    templates = yaml.safe_load(RUNNERS.read_text())
    assert (templates[".kiln"]["id_tokens"], "id_tokens" in templates[".kiln-python"]) == (SIGSTORE, False)


def after_set_up(machine, shown, **variables):
    templates = yaml.safe_load(RUNNERS.read_text())
    template = templates[templates[".kiln"]["extends"]] | templates[".kiln"]
    unset = dict.fromkeys(["CI_DISPOSABLE_ENVIRONMENT", *shown.split()], "")
    script = "\n".join([*template["before_script"], f"printenv {shown}"])
    return run_script(script, unset | template["variables"] | machine | variables).split()


@pytest.mark.parametrize(
    ("runner", "engine"),
    [
        ({}, []),
        ({"CI_DISPOSABLE_ENVIRONMENT": "true"}, ["tcp://docker:2376", "1", "/certs/client"]),
        ({"CI_DISPOSABLE_ENVIRONMENT": "true", "DOCKER_HOST": "ssh://lab"}, ["ssh://lab"]),
    ],
)
def test_gitlab_uses_the_docker_service_only_in_a_container(programs, tmp_path, runner, engine):
    shown = "DOCKER_HOST DOCKER_TLS_VERIFY DOCKER_CERT_PATH"
    assert after_set_up(programs(mamba="true"), shown, **runner) == engine
    assert (tmp_path / ".docker/cli-plugins/docker-buildx").is_symlink() == bool(runner)


@pytest.mark.parametrize(
    ("variables", "login"),
    [
        ({"KILN_REPO": "gitlab.example:5050/team/vllm"}, ["ci", "job-token"]),
        (
            {"KILN_REPO": "gitlab.example:5050/a/b", "KILN_USERNAME": "me", "KILN_PASSWORD": "own"},
            ["me", "own"],
        ),
        ({"KILN_REPO": "harbor.example/team/vllm"}, []),
    ],
)
def test_gitlabs_token_goes_to_its_own_registry_alone(variables, login):
    job = {
        "CI_REGISTRY": "gitlab.example:5050",
        "CI_REGISTRY_USER": "ci",
        "CI_REGISTRY_PASSWORD": "job-token",
    }
    assert after_set_up(job, "KILN_USERNAME KILN_PASSWORD", **variables) == login


def test_gitlabs_own_jobs_get_no_signing_token():
    pipeline = yaml.safe_load((CHECKOUT / "examples/gitlab/gitlab-ci.yml").read_text())
    parents = {name: pipeline[name].get("extends") for name in ("tests", "patches", "select")}
    assert parents == {"tests": None, "patches": ".kiln-python", "select": [".kiln-python", ".on-main"]}
    assert (pipeline["upgrade"]["extends"], "environment" in pipeline["upgrade"]) == (".kiln-engine", False)
    engine = yaml.safe_dump(yaml.safe_load(RUNNERS.read_text())[".kiln-engine"])
    assert ("id_tokens" in engine, "PASSWORD" in engine) == (False, False)


@pytest.mark.parametrize("job", ["build", "promote"])
def test_with_a_policy_githubs_jobs_get_the_scanners_and_write_sarif(kiln, images, programs, tmp_path, job):
    images.add("team", 'extends = "cpu"\nscan.fail_on = "high"')
    (entry,) = json.loads(kiln("matrix", "--images", images, "--device=team").out)["include"]
    machine = programs(python3='echo "$*"', grype="true", syft="true")
    machine |= {"RUNNER_TEMP": str(tmp_path), "GITHUB_PATH": str(tmp_path / "path")}
    context = {"github": {}, "vars": {}, "secrets": {}, "matrix": {}, "inputs": {"entry": json.dumps(entry)}}
    assert "--sarif findings.sarif" in run_github_job("device.yml", job, context, machine)
    assert (tmp_path / "path").read_text() == f"{tmp_path}/scanners\n"


def test_with_a_policy_in_kiln_toml_gitlabs_jobs_get_the_scanners_and_keep_the_sarif(kiln):
    Path(os.environ["KILN_CONFIG"]).write_text('scan.fail_on = "high"')
    child = yaml.safe_load(kiln("matrix", "--device=cpu", "--format=gitlab").out)
    for job in (child["build cpu linux/amd64"], child["promote cpu"]):
        assert job["variables"] == {"KILN_SCAN": "true"}
        assert job["script"][0].endswith("--sarif findings.sarif")
        assert job["artifacts"] == {"when": "always", "paths": ["findings.sarif"]}


@pytest.fixture
def scanner_mirror(tmp_path):
    """It has archives under the pinned names, with other contents."""
    for name, version in re.findall(r"(?m)^install_release (\w+) (\S+)", INSTALLER.read_text()):
        folder = tmp_path / f"anchore/{name}/releases/download/v{version}"
        folder.mkdir(parents=True)
        for architecture in ("amd64", "arm64"):
            with tarfile.open(folder / f"{name}_{version}_linux_{architecture}.tar.gz", "w:gz") as archive:
                archive.addfile(tarfile.TarInfo(name))
    (tmp_path / "python3").symlink_to(sys.executable)
    return {"KILN_SCANNER_MIRROR": tmp_path.as_uri(), "PATH": f"{tmp_path}:{os.defpath}"}


def test_a_scanner_with_another_checksum_is_not_installed(scanner_mirror, tmp_path):
    assert "pinned checksum" in run_script(f"{INSTALLER} {tmp_path}/bin", scanner_mirror, expect=3)
    assert not (tmp_path / "bin/grype").exists()


def test_scanners_whose_checksums_are_accepted_are_unpacked(scanner_mirror, programs, tmp_path):
    programs(sha256sum="cat >/dev/null")
    run_script(f"{INSTALLER} {tmp_path}/bin", scanner_mirror)
    assert sorted(os.listdir(tmp_path / "bin")) == ["grype", "syft"]
