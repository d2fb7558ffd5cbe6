"""What a test with no weights concludes, records and blocks. The engine and vLLM's answers are fakes."""

import json
from contextlib import contextmanager
from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest
from test_smoke_levels import engine, statuses  # noqa: F401

from support.site import this_site
from vllm_kiln.evidence.records import failed, passed
from vllm_kiln.planning.document import device_document
from vllm_kiln.proving import miniature, weightless
from vllm_kiln.proving.front_end import Reading, Started
from vllm_kiln.proving.history import History
from vllm_kiln.proving.server import ServerLostError

BIG = {"big/config.json": "{}", "big/vocab.txt": "a", "big/model.safetensors": "damaged, and never read"}
UNKNOWN = {"model_architectures": ["NewForCausalLM"], "errors": {"model": "not supported"}}


@pytest.fixture
def vllm(monkeypatch):
    """A release with no render server. A test changes its `reading`, or what its `miniature` gives."""
    fake = SimpleNamespace(reading={}, miniature=passed("miniature", ""), setups=[])

    @contextmanager
    def started_front_end(_engine, setup, _log):
        fake.setups.append(setup)
        usual = {
            "transformers": "5",
            "architectures": ["OldForCausalLM"],
            "model_architectures": ["OldForCausalLM"],
            "quantisations": ["fp8"],
            "unloaded_plugins": [],
            "has_render_server": False,
        }
        yield Started(None, Reading(**usual | fake.reading), ServerLostError("it exited", died=True))

    monkeypatch.setattr(weightless, "started_front_end", started_front_end)
    monkeypatch.setattr(miniature, "check_miniature", lambda *_: fake.miniature)
    return fake


@pytest.fixture
def smoke(kiln, engine, vllm, images, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("KILN_STATE_HOME", str(tmp_path / "state"))

    def test(*words, device="", parent="cpu", has_file=True, expect=0):
        images.add("team", f'extends = "{parent}"\n{device}', BIG)
        document = json.dumps(device_document(images.load("team")) | {"runtime_patches": []})
        engine.files["/opt/kiln/device.json"] = {"device.json": document}
        report = tmp_path / "report.json"
        outcome = kiln(
            "smoke", *(["--images", images] if has_file else []), "--image", "it", "--report", report, *words
        )
        assert outcome.code == expect, outcome.err
        return outcome, json.loads(report.read_text())["images"][0] if report.exists() else None

    return test


@pytest.fixture
def ask(smoke, images):
    return lambda *words, **more: smoke("--no-weights", "--model", images.path / "team/big", *words, **more)


@pytest.fixture
def promise(smoke):
    def test(*words, device="", **more):
        return smoke(*words, device=f'smoke.models = ["big"]\n{device}', **more)

    return test


def is_blocked():
    return History(this_site().cache).verdict("sha256:1").is_blocked


def test_it_earns_no_level_and_says_that_no_weights_ran(ask, engine):  # noqa: F811
    outcome, evidence = ask()
    assert evidence["evidence"] == "static"
    assert evidence["without_weights"][0]["real_weights_ran"] is False
    assert "the real weights of big never ran" in outcome.out
    assert "Serve it" not in outcome.out
    assert engine.created == []


def test_it_does_not_meet_a_required_level(ask):
    outcome, _ = ask("--require", "cpu", expect=5)
    assert "--no-weights was given" in outcome.err


def test_the_container_gets_no_weight_file(ask, vllm):
    ask()
    assert list(vllm.setups[0].server_launch().mounts) == ["/model/config.json", "/model/vocab.txt"]


def test_a_release_with_no_render_server_skips_the_prompts(ask):
    outcome, evidence = ask()
    assert statuses(evidence)["prompts (big)"] == "skipped"
    assert "has no render server" in outcome.out


def test_a_render_server_that_dies_fails_with_its_error(ask, vllm):
    vllm.reading = {"has_render_server": True, "server_error": "ImportError: no parser"}
    outcome, _ = ask(expect=5)
    assert "ImportError: no parser" in outcome.err


def test_an_unknown_model_that_was_typed_fails_and_blocks_nothing(ask, vllm):
    vllm.reading = UNKNOWN
    outcome, _ = ask(expect=5)
    assert "does not know the architecture NewForCausalLM" in outcome.err
    assert not is_blocked()


def test_wrong_numbers_block_whoever_asked(ask, vllm):
    vllm.miniature = failed("miniature", "log-probabilities differ")
    ask(expect=5)
    assert is_blocked()


def test_a_listed_model_is_tested_after_the_usual_one(promise):
    _, evidence = promise()
    assert evidence["evidence"] == "cpu"
    assert statuses(evidence)["miniature (big)"] == "passed"


def test_an_unknown_model_that_is_listed_blocks_the_image(promise, vllm):
    vllm.reading = UNKNOWN
    _, evidence = promise(expect=5)
    assert evidence["evidence"] == "none"
    assert is_blocked()


def test_a_pass_with_other_files_or_flags_does_not_lift_the_block(promise, vllm, monkeypatch):
    vllm.reading = UNKNOWN
    promise("--no-weights", expect=5)
    vllm.reading = {}
    monkeypatch.setattr("vllm_kiln.evidence.records.datetime", Later)
    promise("--no-weights", "--", "--trust-remote-code", expect=5)
    with monkeypatch.context() as edited:
        edited.setitem(BIG, "big/config.json", "{ }")
        promise("--no-weights", expect=5)
    promise("--no-weights")
    assert not is_blocked()


class Later:
    @staticmethod
    def now(zone):
        return datetime.now(zone) + timedelta(minutes=1)


def test_a_listed_model_gets_the_devices_flags_and_not_those_of_the_small_model(promise, vllm):
    flags = 'serve.args = ["--max-model-len", "99999"]\nsmoke.args = ["--max-model-len", "512"]'
    promise("--", "--seed", "1", device=flags)
    assert vllm.setups[0].all_arguments[:2] == ["--max-model-len", "99999"]
    assert not {"512", "--seed"} & set(vllm.setups[0].all_arguments)


def test_a_listed_folder_is_never_looked_for_on_a_hub(smoke):
    outcome, evidence = smoke(device='smoke.models = ["big"]', has_file=False)
    assert statuses(evidence)["architecture (big)"] == "skipped"
    assert evidence["without_weights"] == []
    assert "its folder is not on this machine" in outcome.out


def test_a_listed_folder_is_found_again_with_no_device_file(promise, smoke):
    promise("--no-weights")
    _, evidence = smoke("--no-weights", device='smoke.models = ["big"]', has_file=False)
    assert statuses(evidence)["architecture (big)"] == "passed"


@pytest.mark.parametrize(
    ("reading", "check", "status"),
    [
        ({"quantisation": "fp8"}, "quantisation", "passed"),
        ({"quantisation": "fp3", "errors": {"model": "unknown"}}, "quantisation", "failed"),
        ({"quantisation": "fp8", "errors": {"quantisation": "bad block size"}}, "quantisation", "failed"),
        ({"errors": {"architecture": "ImportError"}}, "architecture", "failed"),
        ({"errors": {"flags": "unrecognized arguments"}}, "flags", "failed"),
        ({"errors": {"model": "too long"}}, "flags", "failed"),
        ({"errors": {"engine": "not divisible"}}, "flags", "failed"),
        ({"declined": "fp8"}, "kernels", "skipped"),
    ],
)
def test_each_refusal_is_put_down_to_its_own_check(ask, vllm, reading, check, status):
    vllm.reading = reading
    _, evidence = ask(expect=5 if status == "failed" else 0)
    assert statuses(evidence)[f"{check} (big)"] == status
    assert list(statuses(evidence).values()).count("failed") == (status == "failed")


def test_a_model_that_a_vendors_plugin_may_add_is_not_judged_without_the_card(ask, vllm):
    vllm.reading = {**UNKNOWN, "unloaded_plugins": ["ascend"]}
    _, evidence = ask(parent="ascend910b")
    assert statuses(evidence)["architecture (big)"] == "skipped"


@pytest.mark.parametrize(
    ("words", "problem"), [([], "needs a model"), (["--run", "true", "--model", "x"], "--run")]
)
def test_what_cannot_work_with_no_weights_is_refused(smoke, words, problem):
    outcome, _ = smoke("--no-weights", *words, expect=2)
    assert problem in outcome.err
