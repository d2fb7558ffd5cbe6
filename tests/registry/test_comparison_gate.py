"""A release needs a comparison with the last one, and that must not have found it worse."""

import pytest

from support.registry import releases_of
from vllm_kiln.evidence.comparisons import AnswerPair, Comparison, Finding, Side
from vllm_kiln.publishing.published import read_published

GATED = {"compares_with": "latest"}
LOST = Finding(kind="metrics", name="vllm:waiting", old="vllm:waiting", detail="This metric is gone.")
SLOW = Finding(kind="speed", name="throughput", old=100, new=50)


def compared(old, new, *findings, **fields):
    sides = {
        role: Side(
            image=str(image), id=image.manifest.config_digest, digest=image.digest, vllm_version="0.32.0"
        )
        for role, image in (("old", old), ("new", new))
    }
    usual = {"against": "latest", "model": "small", "accelerator": "Fake card", "served": True}
    return [Comparison(**sides, findings=list(findings), **(usual | fields))]


@pytest.fixture
def first(kiln, candidate):
    image = candidate(**GATED)
    assert kiln("promote", image).code == 0
    return image


@pytest.fixture
def second(first, candidate):
    return candidate(**GATED)


def latest(repo):
    return releases_of(repo)["card-latest"]


def test_an_image_that_was_not_compared_stays_a_candidate(kiln, first, second, repo):
    outcome = kiln("promote", second)
    assert outcome.code == 6
    assert f"smoke --image {second} --attach" in outcome.err
    assert latest(repo) == first.digest


def test_an_image_that_is_not_worse_is_released_and_verify_says_so(kiln, first, second, repo):
    second.prove("device", comparisons=compared(first, second))
    assert kiln("promote", second).code == 0
    assert f"Nothing was found to be worse than {first}" in kiln("verify", f"{repo}:card-latest").out


def test_a_worse_image_needs_each_change_accepted_and_the_reasons_go_on_record(kiln, first, second, repo):
    second.prove("device", comparisons=compared(first, second, LOST, SLOW))
    assert "metrics/vllm:waiting, speed/throughput" in kiln("promote", second).err
    assert kiln("promote", second, "--accept-change", "vllm:waiting=Nobody reads it").code == 6
    assert latest(repo) == first.digest
    assert kiln("promote", second, "--accept-change", "speed=Correct matters more").code == 0
    shown = kiln("verify", f"{repo}:card-latest").out
    assert "Accepted metrics/vllm:waiting: Nobody reads it" in shown
    assert "Accepted speed/throughput: Correct matters more" in shown


def test_only_the_same_test_replaces_a_worse_result(kiln, first, second):
    second.prove("device", comparisons=compared(first, second, SLOW))
    second.prove("device", comparisons=compared(first, second, model="another"))
    assert kiln("promote", second).code == 6
    second.prove("device", comparisons=compared(first, second))
    assert kiln("promote", second).code == 0


def test_a_comparison_on_the_cpu_does_not_speak_for_the_accelerator(kiln, first, second):
    second.prove("cpu", comparisons=compared(first, second, accelerator=""))
    assert kiln("promote", second).code == 6


def test_a_comparison_lapses_when_another_release_comes_between(kiln, candidate, first, second):
    third = candidate(**GATED)
    for image in (second, third):
        image.prove("device", comparisons=compared(first, image))
    assert kiln("promote", second).code == 0
    assert kiln("promote", third).code == 6


def test_an_urgent_fix_can_go_uncompared_on_record(kiln, second, repo):
    assert kiln("promote", second, "--accept-change", "not-compared=The site is down").code == 0
    assert "The site is down" in kiln("verify", f"{repo}:card-latest").out


def test_a_rollback_needs_no_comparison(kiln, first, second, repo):
    second.prove("device", comparisons=compared(first, second))
    kiln("promote", second)
    first.prove("device", comparisons=compared(second, first, SLOW))
    assert kiln("promote", f"{repo}:card-0.32.0-r1").code == 0
    assert latest(repo) == first.digest


@pytest.mark.parametrize(("old", "code"), [("its id", 0), ("0.32.0", 0), ("0123456789ab", 6), ("0.31.0", 6)])
def test_the_device_file_accepts_a_change_only_against_the_image_that_it_names(
    kiln, first, second, images, old, code
):
    old = first.manifest.config_digest[7:19] if old == "its id" else old
    accept = f'[[compare.accept]]\nname = "metrics/vllm:waiting"\nold = "{old}"\nreason = "Renamed"'
    images.add("card", f'extends = "cpu"\n{accept}')
    second.prove("device", comparisons=compared(first, second, LOST))
    assert kiln("promote", second, "--images", images).code == code


def test_a_teams_prompts_and_answers_never_reach_the_registry(first, second):
    changed = Finding(kind="answers", name="greedy-text", old="our plan is X", new="our plan is Y")
    pair = AnswerPair(name="1", prompt="What is our plan?", old=changed.old, new=changed.new, is_same=False)
    second.prove("device", comparisons=compared(first, second, changed, prompts="abc", answers=[pair]))
    evidence = read_published(second.repository, second.manifest).evidence
    assert evidence.comparisons[0].verdict == "worse"
    assert "our plan" not in evidence.model_dump_json()
