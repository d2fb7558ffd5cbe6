import json
import shutil
import subprocess

import pytest
import yaml

from support.devices import CHECKOUT, run_kiln
from support.registry import run
from support.site import this_site
from support.workflows import RUNNERS, WORKFLOWS, commit_all
from vllm_kiln.ci.this_job import this_source

PATCH = "--- a/vllm/x.py\n+++ b/vllm/x.py\n@@ -1 +1 @@\n-a = 1\n+a = {}\n"
BOTH = 'extends = "ascend910b"\npublish.platforms = ["amd64", "aarch64"]\n'


def selected(output):
    return [entry["device"] for entry in json.loads(output.splitlines()[-1])["include"]]


def test_since_follows_inputs_not_paths(kiln, images):
    images.add(
        "parent", 'extends = "cpu"\nvllm.patches = ["../fix.patch"]', {"../fix.patch": PATCH.format(2)}
    )
    images.add("child", 'extends = "parent"')
    images.add("apart", 'extends = "cpu"')
    commit_all(images.path)
    since = ("matrix", "--images", images, "--since")
    images.add("apart", '# Reworded.\nextends = "cpu"\nci.runner = ["other"]', {"notes.md": "unused"})
    assert selected(kiln(*since, "HEAD").out) == []
    (images.path / "fix.patch").write_text(PATCH.format(3))
    images.add("new", 'extends = "cpu"')
    assert selected(kiln(*since, "HEAD").out) == ["child", "new", "parent"]
    assert "apart" in selected(kiln(*since, "0" * 40).out)
    outcome = kiln(*since, "no-such-ref")
    assert (outcome.code, "shallow clone" in outcome.err) == (2, True)
    assert run("git", "diff", "--cached", "--name-only", cwd=images) == ""


def test_a_commit_comes_after_its_parent_whatever_the_clock_says(images, monkeypatch):
    sources = []
    for year in (2030, 2020):
        monkeypatch.setenv("GIT_COMMITTER_DATE", f"{year}-01-01T00:00:00Z")
        images.add("team", f'extends = "cpu"  # {year}')
        commit_all(images.path)
        sources.append(this_source(images.path, this_site()))
    assert sources[0].position < sources[1].position


def test_a_commit_that_cannot_be_read_selects_everything(kiln, images):
    images.add("team", "extends = ")
    commit_all(images.path)
    images.add("team", 'extends = "cpu"')
    outcome = kiln("matrix", "--images", images, "--since=HEAD", "--device=cpu,team")
    assert (selected(outcome.out), "all count as changed" in outcome.err) == (["cpu", "team"], True)


def test_the_tools_own_code_is_an_input(tmp_path):
    clone = tmp_path / "clone"
    for name in ("vllm_kiln", "images", "plugin", "templates"):
        shutil.copytree(CHECKOUT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(CHECKOUT / "Dockerfile.base", clone)
    commit_all(clone)
    with (clone / "vllm_kiln/in_image/install_conda.sh").open("a") as script:
        script.write("true\n")
    command = [CHECKOUT / ".venv-test/bin/python", "-m", "vllm_kiln"]
    assert selected(run_kiln("matrix", "--since=HEAD", command=command, cwd=clone)) == [
        "cpu",
        "cpu-native",
        "cuda",
        "zen",
    ]


def schema_check(kind, *files):
    run(CHECKOUT / ".venv-test/bin/check-jsonschema", f"--builtin-schema=vendor.{kind}", *files)


def test_gitlab_pipelines_fit_the_schema_and_chain_their_jobs(kiln, images, tmp_path):
    images.add("npu", BOTH)
    commit_all(images.path)
    words = ("matrix", "--images", images, "--format=gitlab")
    (tmp_path / "all.yml").write_text(kiln(*words, "--device=cpu,npu").out)
    (tmp_path / "none.yml").write_text(kiln(*words, "--since=HEAD").out)
    # The schema does not look inside a hidden job.
    for name, text in (("child", (tmp_path / "all.yml").read_text()), ("runners", RUNNERS.read_text())):
        shown = {key.lstrip("."): job for key, job in yaml.safe_load(text).items()}
        (tmp_path / f"{name}-shown.yml").write_text(yaml.safe_dump(shown))
    schema_check("gitlab-ci", *tmp_path.glob("*.yml"), *(CHECKOUT / "examples/gitlab").glob("*.yml"))
    jobs = yaml.safe_load((tmp_path / "all.yml").read_text())
    assert jobs["promote cpu"]["needs"] == ["build cpu linux/amd64"]
    assert jobs["promote npu"]["needs"] == ["card npu linux/amd64", "card npu linux/arm64"]
    assert jobs["card npu linux/arm64"]["tags"] == ["npu", "arm64"]


@pytest.mark.parametrize("workflow", sorted(WORKFLOWS.iterdir()), ids=lambda path: path.name)
def test_workflow_passes_actionlint(workflow):
    assert run("actionlint", workflow, cwd=CHECKOUT) == ""


def test_both_checkers_refuse_a_mistake(tmp_path):
    workflow = (WORKFLOWS / "device.yml").read_text().replace("packages: write", "package: write")
    runners = RUNNERS.read_text().replace("aud:", "audience:")
    schema = [CHECKOUT / ".venv-test/bin/check-jsonschema", "--builtin-schema=vendor.gitlab-ci"]
    for command, text, named in (
        (["actionlint"], workflow, '"package"'),
        (schema, runners.replace(".kiln:", "job:"), "id_tokens"),
    ):
        (tmp_path / "wrong.yml").write_text(text)
        result = subprocess.run([*command, tmp_path / "wrong.yml"], capture_output=True, text=True)
        assert (result.returncode, named in result.stdout) == (1, True), result.stdout


def test_the_ci_scripts_pass_shellcheck():
    assert run("shellcheck", *(CHECKOUT / ".ci").iterdir()) == ""
