import random

import pytest

from support.records import record
from support.site import this_site
from vllm_kiln.errors import PublishError
from vllm_kiln.evidence.records import Host, failed, now, passed, skipped
from vllm_kiln.evidence.rules import judge, may_be_released, waive
from vllm_kiln.proving.history import History

TYPO = [passed("packages", ""), failed("health", "unrecognized arguments")]
TOO_SLOW = [passed("packages", ""), passed("health", ""), failed("chat", "the deadline", inconclusive=True)]
DECLINED = [passed("packages", ""), failed("health", "no kernel for AWQ", inconclusive=True)]


def level(*records):
    verdict = judge(records)
    assert verdict == judge(records[::-1])
    return "held" if verdict.is_blocked else verdict.best.evidence


def host(*features):
    return Host(cpu="A CPU", architecture="x86_64", cores=2, cpu_features=list(features))


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ("static cpu static", "cpu"),
        ("device cpu!", "held"),
        ("cpu! static", "held"),
        ("cpu! cpu", "cpu"),
        ("cpu! device", "held"),
        ("cpu device! cpu", "held"),
        ("device! static! device", "device"),
    ],
)
def test_a_failure_holds_until_a_later_pass_in_the_same_place(history, expected):
    assert (
        level(*(record(word.rstrip("!"), fails=word.endswith("!")) for word in history.split())) == expected
    )


@pytest.mark.parametrize(
    "other", [{"model_revision": "b"}, {"serve_flags": ["--dtype", "float32"]}, {"host": host("avx2")}]
)
def test_wrong_answers_are_not_lifted_by_another_test_but_a_mistake_of_the_run_is(other):
    test = {"model_revision": "a", "serve_flags": [], "host": host("avx2", "amx_tile")}
    assert level(record("cpu", fails=True, **test), record("cpu", **test | other)) == "held"
    assert level(record("cpu", fails=True, **test), record("cpu", **test)) == "cpu"
    assert level(record("cpu", fails=True, checks=TYPO, **test), record("cpu", **test | other)) == "cpu"
    assert level(record("cpu"), record("cpu", fails=True, checks=TYPO), record("static")) == "held"


@pytest.mark.parametrize("checks", [TOO_SLOW, DECLINED])
def test_an_inconclusive_run_leaves_an_earlier_pass_standing(checks):
    assert level(record("cpu"), record("cpu", fails=True, checks=checks)) == "cpu"


@pytest.mark.parametrize("claimed", ["none", "cpu"])
def test_an_inconclusive_run_is_no_pass(claimed):
    with pytest.raises(PublishError, match="passed no test"):
        judge([record("cpu", checks=TOO_SLOW, evidence=claimed)]).evidence("it")


def test_an_inconclusive_run_lifts_no_failure():
    assert (
        level(record("cpu"), record("cpu", fails=True), record("cpu", fails=True, checks=TOO_SLOW)) == "held"
    )


def test_a_wrong_answer_blocks_although_the_run_then_timed_out():
    checks = [*TOO_SLOW, failed("correctness", "wrong answers")]
    assert level(record("cpu"), record("cpu", fails=True, checks=checks)) == "held"


def test_a_run_that_skips_the_failed_check_does_not_lift_it():
    good = record("cpu").checks
    failure = record("cpu", fails=True, checks=[*good, failed("long-prompt", "HTTP 500")])
    assert level(failure, record("cpu", checks=[*good, skipped("long-prompt", "no room")])) == "held"


def test_a_waiver_covers_the_wrong_answers_so_far_and_nothing_else():
    history = [record("cpu"), record("cpu", fails=True, model="odd")]
    history.append(waive(judge(history), "We do not serve it", now()))
    (waiver,) = judge(history).evidence("it").waivers
    assert waiver.reason == "We do not serve it"
    assert waiver.model == "odd"
    assert waiver.checks[0].detail == "wrong answers"
    assert level(*history, record("cpu", fails=True, model="odd")) == "held"
    assert waive(judge([record("cpu"), record("cpu", fails=True, checks=TYPO)]), "Why not", now()) is None
    assert waive(judge([record("cpu", fails=True)]), "It never passed", now()) is None


def test_a_failure_can_neither_accept_nor_waive():
    wrong = record("cpu", fails=True, model="odd")
    waivers = waive(judge([record("cpu"), wrong]), "Trust me", now()).waivers
    forged = record("cpu", fails=True, checks=TYPO, accepted=True, waivers=waivers)
    assert not may_be_released(judge([record("cpu")], [forged]).evidence("it"))
    assert judge([record("cpu")], [wrong, forged]).unanswered == (wrong,)


@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
def test_a_record_that_is_cut_short_holds_the_image_and_is_named(kept, tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_STATE_HOME", str(tmp_path))
    History(this_site().cache).remember(record("cpu", fails=True, id="sha256:1"))
    (path,) = tmp_path.rglob("*.json")
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    History(this_site().cache).remember(record("cpu", id="sha256:1"))
    with pytest.raises(PublishError, match=path.name):
        History(this_site().cache).verdict("sha256:1").evidence("it")


def test_no_history_releases_an_image_with_an_unanswered_wrong_answer():
    """`owed` is kept event by event, with no knowledge of the rules' code."""
    tests = [(place, model, flags) for place in ("cpu", "device") for model in "ab" for flags in ([], ["-x"])]
    events = ["pass"] * 5 + ["wrong", "wrong", "typo", "waive", "audit only", "interrupted", "cut short"]
    outcomes = []
    for seed in range(600):
        chance, trusted, unsigned, unreadable = random.Random(seed), [], [], []
        owed, is_muddled, some_tests = [], False, chance.sample(tests, 2)
        for _ in range(chance.randint(1, 9)):
            event, test, is_signed = chance.choice(events), chance.choice(some_tests), chance.random() < 0.8
            settings, made = {"model_revision": test[1], "serve_flags": test[2]}, None
            if event == "pass":
                made = record(test[0], accepted=chance.random() < 0.3, **settings)
                owed = [other for other in owed if other != test or not is_signed]
            elif event == "wrong":
                made, owed = record(test[0], fails=True, **settings), [*owed, test]
            elif event == "waive":
                made = waive(judge(trusted, unsigned), "A reason", now())
                owed = [] if made and is_signed else owed
            elif event == "audit only":
                made = record("static", accepted=True)
            elif event == "cut short" and chance.random() < 0.3:
                unreadable.append(PublishError("cut short"))
            elif event in ("typo", "interrupted"):
                checks = TYPO if event == "typo" else [failed("build", "interrupted")]
                made, is_muddled = record(test[0], fails=True, checks=checks, **settings), True
            if made:
                (trusted if is_signed else unsigned).append(made)
            for records in (trusted, unsigned):
                chance.shuffle(records)
            verdict = judge(trusted, unsigned, unreadable)
            if owed or unreadable:
                assert verdict.is_blocked, seed
                with pytest.raises(PublishError):
                    verdict.evidence("it")
            elif not is_muddled:
                assert not verdict.is_blocked, seed
            outcomes.append((bool(owed), verdict.is_blocked, bool(verdict.best and verdict.best.waivers)))
    assert min(map(outcomes.count, [(True, True, True), (False, False, True), (False, False, False)])) > 5
