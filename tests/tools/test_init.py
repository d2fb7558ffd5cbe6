"""`init` in a team's own repository, with the installed tool."""

import json
import os
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from support.devices import CHECKOUT, run_kiln
from support.registry import run
from support.workflows import run_script
from vllm_kiln._util.user_files import tomllib

FOLDER = "our images/it's $x"


@pytest.fixture
def team(tmp_path, monkeypatch, installed_tool, apart_from_this_machine):
    del os.environ["KILN_CONFIG"]
    monkeypatch.chdir(tmp_path)
    run("git", "init", "-q")
    os.environ["PATH"] += f":{installed_tool.parent}"
    return lambda *words, **options: run_kiln(*words, command=[installed_tool], **options)


def test_the_device_names_its_schema_and_every_comment_in_it_is_valid(team):
    team("init", "search", "--extends=cuda")
    text = Path("my-images/search/device.toml").read_text()
    schema = json.loads(Path("my-images/search", re.match(r"#:schema (\S+)", text)[1]).read_text())
    assert schema == json.loads(team("show", "--schema"))
    document = tomllib.loads(re.sub(r'(?m)^# (?=\[|\w+ =|")', "", text))
    jsonschema.validate(document, schema)
    assert {"base", "python", "files", "labels", "serve", "smoke"} < set(document)
    assert json.loads(team("list", "--json"))[0]["name"] == "search"
    assert "would build" in team("--device=search", "--dry-run")
    assert "exists, so nothing was written" in team("init", "search", expect=2)
    assert Path("my-images/search/device.toml").read_text() == text


def test_the_github_pipeline_passes_actionlint_and_finds_the_device(team):
    team("init", "search", "--images", FOLDER, "--ci=github")
    Path("kiln.toml").unlink()
    assert run("actionlint") == run("shellcheck", *Path(".ci").iterdir()) == ""
    assert [path for path in Path().glob(".[cg]i*/**/*.yml") if "build.py" in path.read_text()] == []
    assert sorted(os.listdir(".github/workflows")) == ["device.yml", "images.yml", "upgrade.yml"]
    step = yaml.safe_load(Path(".github/workflows/images.yml").read_text())["jobs"]["matrix"]["steps"][-1]
    run_script(step["run"], {"GITHUB_OUTPUT": "output"}, cwd=Path.cwd())
    assert [it["device"] for it in json.loads(Path("output").read_text()[7:])["include"]] == ["search"]
    assert "add it to KILN_DEVICES" in team("init", "second", "--images", FOLDER, "--ci=github")


def test_the_gitlab_pipeline_leaves_the_teams_own_alone_and_its_child_runs_the_tool(team):
    Path(".gitlab-ci.yml").write_text("theirs: {script: [make]}\n")
    assert "Include .ci/kiln.gitlab-ci.yml" in team("init", "123", "--images", FOLDER, "--ci=gitlab")
    assert Path(".gitlab-ci.yml").read_text() == "theirs: {script: [make]}\n"
    run(
        CHECKOUT / ".venv-test/bin/check-jsonschema",
        "--builtin-schema=vendor.gitlab-ci",
        ".ci/kiln.gitlab-ci.yml",
    )
    jobs = yaml.safe_load(Path(".ci/kiln.gitlab-ci.yml").read_text())
    assert "tests" not in jobs
    assert Path(jobs["include"][0]["local"]).is_file()
    run_script(
        "\n".join(jobs["select"]["script"]), jobs["variables"] | {"CI_PIPELINE_SOURCE": "web"}, cwd=Path.cwd()
    )
    script = yaml.safe_load(Path("images.yml").read_text())["build 123 linux/amd64"]["script"]
    output = run_script("\n".join(script), {"KILN_REPO": "127.0.0.1:9/team"}, expect=3, cwd=Path.cwd())
    assert "No Docker engine answers" in output


def test_a_runner_without_the_tool_is_told_what_to_set(team):
    team("init", "search", "--ci=github")
    assert "KILN_PACKAGE" in run_script("! .ci/vllm-kiln list", {"PATH": os.defpath}, cwd=Path.cwd())


@pytest.mark.parametrize("words", [["Bad Name"], ["../up"], ["ok", "--extends=cpuu"], ["ok", "--ci=github"]])
def test_nothing_is_written_unless_all_can_be(team, words):
    Path(".ci").mkdir()
    Path(".ci/upgrade").write_text("theirs")
    team("init", *words, expect=2)
    assert sorted(os.listdir()) == [".ci", ".git"]


def test_the_users_own_settings_are_not_hidden_by_a_new_file(team):
    (settings := Path.home() / ".config/vllm-kiln/kiln.toml").parent.mkdir(parents=True)
    settings.write_text('proxy = "http://127.0.0.1:9"')
    assert f"`images` in {settings}" in team("init", "search")
    assert not Path("kiln.toml").exists()
