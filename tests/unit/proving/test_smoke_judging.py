import json
from dataclasses import replace

import pytest

from vllm_kiln._util.plugin import flag_value
from vllm_kiln.engine.containers import Output
from vllm_kiln.proving import verdicts
from vllm_kiln.proving.correctness import Score, judge_correctness
from vllm_kiln.proving.questions import BadReplyError, Question, Reply, Step, long_questions, parse_reply

GREEDY = Question("The capital of France is", 2)
STREAMED = replace(GREEDY, streamed=True)
ROWS = [{1: -0.1, 7: -3.0}, {2: -0.70, 8: -0.71}]


def reply(tokens=(1, 2), rows=ROWS, **changes):
    return replace(Reply(GREEDY, " Paris.", tuple(map(Step, tokens, rows)), 5), **changes)


def score(**changes):
    values = {"prompt_tokens": 5, "text": " Paris.", "ended": False, "logprobs": ROWS, "best": [-0.1, -0.7]}
    values |= {"best_text": [" Paris", "."], "best_answer": " Paris.", "entropy": 2, "entropy_variance": 1}
    return Score(**values | changes)


def shifted(amount):
    return [{token: value - amount for token, value in row.items()} for row in ROWS]


ONE_STEP = {"logprobs": ROWS[:1], "best": [-0.1]}


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        (reply(), score()),
        (reply((1, 8), [ROWS[0], {2: -0.71, 8: -0.70}]), score(rounded_logprobs=shifted(0.01))),
        (reply(rows=shifted(0.05)), score(rounded_logprobs=shifted(0.04))),
        (reply((1,)), score(**ONE_STEP, ended=True)),
        (reply(text="Paris.\ufffd"), score()),
        (reply(reasoning="Hm"), score(text="<think>Hm</think> Paris.")),
        (reply((7, 8), question=replace(GREEDY, sampled=True)), score()),
    ],
    ids=["exact", "near tie", "rounding", "ends early", "half a character", "reasoning", "sampled"],
)
def test_correct_answers_pass(answer, reference):
    assert judge_correctness([answer], [reference], "bfloat16").status == "passed"


@pytest.mark.parametrize(
    ("answer", "reference", "reason"),
    [
        (reply((7, 2)), score(), "token 1 should be ' Paris'"),
        (reply((7, 2)), score(rounded_logprobs=shifted(5)), "token 1 should be ' Paris'"),
        (reply((1, 8)), score(), "the server itself scored highest"),
        (reply(text=" Berlin."), score(), "decode to ' Paris.'"),
        (reply(text=" Par is."), score(), "decode to"),
        (reply(prompt_tokens=4), score(), "4 prompt tokens"),
        (reply((1,)), score(**ONE_STEP), "stops after 1"),
        (reply(rows=shifted(0.12)), score(rounded_logprobs=shifted(0.04)), "by 0.1200 on average"),
        (reply(rows=[{1: -0.1, 7: -3.3}, ROWS[1]]), score(rounded_logprobs=shifted(0.05)), "off by 0.300"),
        (
            reply((7, 8), [{7: -20.0}, {8: -20.0}], question=replace(GREEDY, sampled=True)),
            score(logprobs=[{7: -20.0}, {8: -20.0}]),
            "too unlikely",
        ),
    ],
)
def test_wrong_answers_fail(answer, reference, reason):
    check = judge_correctness([answer], [reference], "bfloat16")
    assert check.status == "failed"
    assert reason in check.detail


@pytest.mark.parametrize(
    ("limits", "token", "problem"),
    [
        ({"top_k": 2}, 2, ""),
        ({"top_k": 2}, 3, ""),  # It ties with the second, within rounding.
        ({"top_k": 2}, 4, "token 1 is outside top_k 2"),
        ({"top_p": 0.6}, 2, ""),
        ({"top_p": 0.6}, 4, "token 1 is outside top_p 0.6"),
    ],
)
def test_a_filtered_sample_is_judged_by_its_tokens_alone(limits, token, problem):
    question = replace(GREEDY, max_tokens=1, sampled=True, **limits)
    assert limits.items() <= question.request("model")["body"].items()
    sample = reply((token,), [{1: -0.3, 2: -1.3, 3: -9999.0, 4: -9999.0}], question=question)
    reference = score(logprobs=[{1: -0.7, 2: -1.70, 3: -1.71, 4: -3.0}])
    check = judge_correctness([reply(), sample], [score(), reference], "bfloat16")
    assert check.status == ("failed" if problem else "passed")
    assert problem in check.detail


def test_float32_gets_no_room_for_rounding():
    assert judge_correctness([reply(rows=shifted(0.003))], [score()], "float32").status == "failed"


def body(text=" Paris", token="token_id:1", logprob=-0.1, count=1):
    scores = {"tokens": [token], "token_logprobs": [logprob], "top_logprobs": [{"token_id:7": -3}]}
    choice = {"text": text, "logprobs": {key: values * count for key, values in scores.items()}}
    return json.dumps({"choices": [choice], "usage": {"prompt_tokens": 5}})


def test_a_stream_is_joined():
    usage = '{"choices": [], "usage": {"prompt_tokens": 5}}'
    stream = "".join(f"data: {event}\n\n" for event in (body(), body("."), usage, "[DONE]"))
    parsed = parse_reply(STREAMED, {"status": 200, "body": stream})
    assert parsed == Reply(STREAMED, " Paris.", (Step(1, ROWS[0]),) * 2, 5)


@pytest.mark.parametrize(
    ("question", "status", "text", "reason"),
    [
        (GREEDY, 500, "engine dead", "HTTP 500 engine dead"),
        (GREEDY, 200, "<html>", "not an OpenAI-style answer"),
        (GREEDY, 200, body(text=""), "empty"),
        (GREEDY, 200, body(count=0), "0 scored tokens"),
        (GREEDY, 200, body(count=3), "3 scored tokens"),
        (GREEDY, 200, body(token="Paris"), "not an id"),
        (GREEDY, 200, body(logprob=float("nan")), "not a finite number"),
        (STREAMED, 200, f"data: {body()}\n\n", "did not end"),
        (STREAMED, 200, 'data: {"error": "boom"}\n\ndata: [DONE]\n\n', "boom"),
    ],
)
def test_unusable_responses_are_refused(question, status, text, reason):
    with pytest.raises(BadReplyError, match=reason):
        parse_reply(question, {"status": status, "body": text})


@pytest.mark.parametrize(("texts", "status"), [("abcd", "passed"), ("aacd", "failed"), ("abcc", "failed")])
def test_samples_must_vary_with_and_without_a_seed(texts, status):
    questions = [replace(GREEDY, sampled=True, seed=seed) for seed in (1, 2, None, None)]
    samples = [reply(question=question, text=text) for question, text in zip(questions, texts, strict=True)]
    assert verdicts.judge_replies("sampling", samples).status == status


@pytest.mark.parametrize(
    ("worker", "expected", "status"),
    [
        ({"roles": ["worker"], "platform": "a.Zen"}, "a.Zen", "passed"),
        ({"roles": ["worker"], "platform": "a.Zen"}, "", "passed"),
        ({"roles": ["worker"], "platform": "a.Zen"}, "a.Npu", "failed"),
        ({"roles": ["worker"], "platform": "a.Cpu"}, "", "failed"),
        ({"roles": [], "platform": "a.Zen"}, "a.Zen", "failed"),
    ],
)
def test_every_role_must_report_the_platform(worker, expected, status):
    front = verdicts.ProcessReport(pid=1, roles=["front-end", "engine-core"], platform="a.Zen")
    assert (
        verdicts.judge_platform([front, verdicts.ProcessReport(pid=2, **worker)], expected).status == status
    )


@pytest.mark.parametrize(("code", "clean"), [(0, True), (143, True), (1, False), (137, False), (None, False)])
def test_a_clean_stop(code, clean):
    assert (verdicts.judge_stop(code, 1).status == "passed") == clean


def test_long_prompts_overflow_a_block_unless_it_is_the_whole_context():
    assert [len(question.prompt.split()) > 128 for question in long_questions(128, 256)] == [True, True]
    assert long_questions(2048, 2048) == ()
    assert verdicts.judge_long_prompts([reply(prompt_tokens=128)], 128).status == "failed"


@pytest.mark.parametrize(
    ("arguments", "value"),
    [
        ("--api-key a --api_key=b", "b"),
        ("--api-key a b", "a"),
        ("--api-key --port 1", ""),
        ("--port 1", None),
    ],
)
def test_flags_are_read_as_vllm_reads_them(arguments, value):
    assert flag_value(arguments.split(), "--api-key") == value


def test_json_is_found_among_other_output():
    assert Output(0, '[INFO] hello\n{\n  "a": [\n    1\n  ]\n}\n[W] bye').printed_json() == {"a": [1]}
    assert Output(0, "[INFO] hello").printed_json() is None
