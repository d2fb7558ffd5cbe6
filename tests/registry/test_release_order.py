"""Which release the aliases follow, and which one CI compares with, when pipelines overlap or fail."""

import json

import pytest
import yaml

from support.devices import CHECKOUT, CPU_VLLM
from support.registry import error_answer, releases_of
from support.workflows import run_github_job, run_script
from vllm_kiln.evidence.sources import Source


def commit(number):
    """All in one second, as after a rebase."""
    return Source(commit=str(number) * 40, time=1_800_000_000, depth=number)


def test_an_older_commit_that_ends_last_is_released_and_moves_no_alias(kiln, candidate, repo):
    newer = candidate(source=commit(2))
    older = candidate(source=commit(1))
    kiln("promote", newer)
    outcome = kiln("promote", older)
    assert outcome.code == 0
    assert "later commit 222222222222" in outcome.out
    assert releases_of(repo) == {
        "card-0.32.0-r1": newer.digest,
        "card-0.32.0-r2": older.digest,
        "card-0.32.0": newer.digest,
        "card-latest": newer.digest,
    }


@pytest.mark.parametrize("source", [None, commit(1)])
def test_where_commits_do_not_tell_the_later_build_keeps_the_aliases(kiln, candidate, repo, source):
    older = candidate(source=source)
    newer = candidate(source=source)
    kiln("promote", newer)
    older.prove("device")  # Its card was slow.
    kiln("promote", older)
    assert releases_of(repo)["card-latest"] == newer.digest


def test_an_old_pipeline_that_runs_again_is_no_rollback(kiln, candidate, repo):
    first = candidate(source=commit(1))
    second = candidate(source=commit(2))
    for image in (first, second, first):
        assert kiln("promote", image).code == 0
    assert releases_of(repo)["card-latest"] == second.digest


def test_a_revert_that_gives_an_earlier_image_takes_the_aliases(kiln, candidate, repo):
    first = candidate(source=commit(1))
    second = candidate(source=commit(2))
    kiln("promote", first)
    kiln("promote", second)
    first.prove("device", source=commit(3))
    kiln("promote", first, "--forward-only")
    assert releases_of(repo)["card-latest"] == second.digest
    kiln("promote", first)
    assert releases_of(repo)["card-latest"] == first.digest


def test_latest_goes_on_from_a_rollback_to_an_older_vllm(kiln, candidate, repo):
    kiln("promote", candidate(source=commit(1)))
    kiln("promote", candidate(source=commit(2), vllm_version="0.33.0"))
    kiln("promote", f"{repo}:card-0.32.0-r1")
    fix = candidate(source=commit(3))
    kiln("promote", fix)
    assert releases_of(repo)["card-latest"] == fix.digest


@pytest.fixture
def selected(kiln, repo):
    def devices():
        outcome = kiln("matrix", "--device=cpu", "--repo", repo)
        return [entry["device"] for entry in json.loads(outcome.out)["include"]]

    return devices


@pytest.fixture
def cpu_candidate(kiln, candidate):
    """By default, of the inputs that `cpu` has today."""
    (entry,) = json.loads(kiln("matrix", "--device=cpu").out)["include"]

    def make(number, inputs=entry["builds"][0]["inputs"]):
        return candidate(device="cpu", vllm_version=CPU_VLLM, inputs=inputs, source=commit(number))

    return make


def test_a_change_is_selected_until_it_is_released(kiln, cpu_candidate, selected):
    assert selected() == ["cpu"]
    kiln("promote", cpu_candidate(1, "earlier"))
    fix = cpu_candidate(2)
    assert selected() == ["cpu"]
    kiln("promote", fix)
    assert selected() == []


def test_a_late_release_of_an_older_commit_is_not_the_last_release(kiln, cpu_candidate, selected):
    kiln("promote", cpu_candidate(2, "other"))
    kiln("promote", cpu_candidate(1))
    assert selected() == ["cpu"]


def test_the_next_push_does_not_undo_a_rollback(kiln, cpu_candidate, selected, repo):
    kiln("promote", cpu_candidate(1, "earlier"))
    kiln("promote", cpu_candidate(2))
    assert kiln("promote", f"{repo}:cpu-{CPU_VLLM}-r1").code == 0
    assert selected() == []


def test_a_registry_that_fails_is_no_reason_to_build_nothing(kiln, repo, relay):
    relay.intercept = lambda request: error_answer(400, "UNSUPPORTED", "no")
    outcome = kiln("matrix", "--device=cpu", "--repo", relay.via(repo))
    assert outcome.code == 6
    assert outcome.out == ""


def test_both_shipped_pipelines_ask_the_registry(kiln, cpu_candidate, repo, tmp_path):
    kiln("promote", cpu_candidate(1))
    context = {"github": {}, "vars": {"KILN_REPO": repo}, "secrets": {}}
    run_github_job("images.yml", "matrix", context, {"GITHUB_OUTPUT": str(tmp_path / "output")})
    assert (tmp_path / "output").read_text() == 'matrix={"include": []}\n'

    (tmp_path / ".ci").symlink_to(CHECKOUT / ".ci")
    (script,) = yaml.safe_load((CHECKOUT / "examples/gitlab/gitlab-ci.yml").read_text())["select"]["script"]
    run_script(script, {"KILN_REPO": repo, "KILN_DEVICES": "cpu"}, cwd=tmp_path)
    assert "nothing to build" in yaml.safe_load((tmp_path / "images.yml").read_text())


def test_a_commit_or_a_tree_leaves_the_tags_of_its_version_alone(kiln, candidate, repo):
    release = candidate(source=commit(1))
    kiln("promote", release)
    of_commit = candidate(source=commit(2), vllm_label="gffff00000", vllm_commit="ffff" + "0" * 36)
    kiln("promote", of_commit)
    of_earlier_letter = candidate(source=commit(3), vllm_label="gaaaa00000")
    kiln("promote", of_earlier_letter)
    tags = releases_of(repo)
    assert tags["card-0.32.0"] == release.digest
    assert tags["card-0.32.0_gffff00000-r1"] == of_commit.digest
    assert tags["card-latest"] == of_earlier_letter.digest
    assert "card-0.32.0-r2" not in tags
    kiln("verify", f"{repo}:card-0.32.0_gffff00000-r1")
