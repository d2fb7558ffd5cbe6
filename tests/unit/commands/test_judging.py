"""What a run's own result and the image's history mean together."""

import pytest

from support.fake_engine import FakeApi
from support.records import record
from support.site import this_site
from vllm_kiln.commands.judging import judge_run
from vllm_kiln.engine.client import Engine
from vllm_kiln.errors import SmokeError
from vllm_kiln.evidence.records import failed, passed
from vllm_kiln.proving.history import History
from vllm_kiln.proving.prove import Proof

IMAGE = "sha256:1"
DECLINED = [passed("packages", ""), failed("health", "no kernel for AWQ", inconclusive=True)]


class OneImage(FakeApi):
    def __init__(self):
        self.tags = ["vllm-kiln/card:latest"]

    def inspect_image(self, reference):
        if reference not in (IMAGE, *self.tags):
            return super().inspect_image(reference)
        return {"Id": IMAGE, "Size": 1, "Os": "linux", "Architecture": "amd64", "RepoTags": self.tags}

    def tag(self, _, repository, tag):
        self.tags.append(f"{repository}:{tag}")

    def remove_image(self, name, **_):
        self.tags.remove(name)


@pytest.fixture
def engine():
    return Engine(OneImage(), this_site())


@pytest.fixture
def run(engine):
    def run_one_test(level="cpu", *, require=None, waiver=None, has_error=False, **fields):
        evidence = record(level, id=IMAGE, **fields)
        History(engine.site.cache).remember(evidence)
        error = SmokeError("It failed.") if has_error or fields.get("fails") else None
        return judge_run(engine, Proof(evidence, error), require=require, waiver=waiver)

    return run_one_test


@pytest.mark.parametrize("require", [None, "none", "cpu"])
def test_a_blocked_image_that_passes_another_test_is_an_error(run, require):
    run(fails=True, model="odd")
    error = run(require=require).error
    assert error.exit_code == 5
    assert "odd" in error.remedy


def test_a_waiver_answers_it(run, engine):
    run(fails=True, model="odd")
    assert run(waiver="Nobody serves it").error is None
    assert engine.api.tags == ["vllm-kiln/card:latest"]


def test_a_failure_says_that_it_blocks_the_image(run, engine):
    assert "This failure blocks the image" in run(fails=True).error.remedy
    assert engine.api.tags == ["vllm-kiln/card:held"]


def test_a_declined_model_says_that_it_blocks_nothing(run, engine):
    run()
    assert "blocks nothing" in run(fails=True, checks=DECLINED).error.remedy
    assert engine.api.tags == ["vllm-kiln/card:latest"]


def test_a_declined_model_does_not_hide_an_earlier_failure(run):
    run(fails=True)
    assert "an earlier failure still does" in run(fails=True, checks=DECLINED).error.remedy


def test_a_run_with_an_error_does_not_give_latest_back(run, engine):
    engine.api.tags = ["vllm-kiln/card:held"]
    assert run("static", has_error=True).error
    assert engine.api.tags == ["vllm-kiln/card:held"]
