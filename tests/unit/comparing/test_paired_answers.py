import json
from dataclasses import replace

import pytest

from vllm_kiln.comparing import numbers
from vllm_kiln.comparing.answers import judge_answers, pairs_to_show
from vllm_kiln.comparing.prompts import Prompt, chat
from vllm_kiln.comparing.replies import Message, Reply, read_reply
from vllm_kiln.proving.questions import Step

PLAIN = Prompt("plain", chat("Hi"))
WRITTEN = Prompt("written", chat("Hi"), topic="tool-call", forced_text="<tool_call>...")
CALL = Message(calls=(("get_weather", '{"city": "Paris"}'),), finish_reason="tool_calls")


def reply(text="a b", *, shift=0.0, second=(2, -0.1, 3, -2.0), **more):
    """`second` is the second step: its chosen token with its score, and the runner-up with its own."""
    chosen, score, other, other_score = second
    steps = (
        Step(1, {1: -0.2 + shift, 9: -3.0 + shift}),
        Step(chosen, {chosen: score + shift, other: other_score + shift}),
    )
    fields = {"prompt_ids": (5, 6), "prompt_length": 2, "tokens": (1, chosen), "steps": steps}
    return Reply(Message(text, finish_reason="stop"), **(fields | more))


def found(old, new, again=None, prompt=PLAIN, limit=0.05):
    sides = [{prompt.name: one} for one in (old, again or old, new)]
    return {(finding.full_name, finding.outcome) for finding in judge_answers([prompt], *sides, limit)}


def test_the_same_answers_give_no_finding():
    assert found(reply(), reply()) == set()


def test_other_prompt_tokens_block_even_if_their_number_is_the_same():
    assert found(reply(), reply(prompt_ids=(5, 7))) == {("answers/prompt-tokens", "worse")}


def test_a_prompt_that_only_the_chat_route_changes_is_seen_by_its_length():
    assert found(reply(), reply(prompt_length=9)) == {("answers/prompt-tokens", "worse")}


def test_a_template_that_writes_the_time_is_too_noisy():
    later = reply(prompt_ids=(5, 8))
    assert found(reply(), reply(prompt_ids=(5, 7)), later) == {("answers/prompt-tokens", "noisy")}


def test_a_flip_between_two_likely_tokens_is_only_a_change():
    old = reply(second=(2, -0.70, 3, -0.72))
    new = reply("a c", second=(3, -0.70, 2, -0.73))
    assert found(old, new) == {("answers/greedy-text", "changed")}


def test_a_flip_to_an_unlikely_token_blocks():
    assert found(reply(), reply("a c", second=(3, -0.1, 2, -2.0))) == {("answers/greedy-text", "worse")}


def test_another_choice_from_the_same_scores_blocks_however_close_they_are():
    old = reply(second=(2, -0.70, 3, -0.72))
    new = reply("a c", second=(3, -0.72, 2, -0.70))
    assert found(old, new) == {("answers/greedy-text", "worse")}


def test_an_answer_that_stops_early_blocks():
    short = reply("a", tokens=(1,), steps=reply().steps[:1])
    assert found(reply(), short) == {("answers/greedy-text", "worse")}


def test_other_text_from_the_same_tokens_blocks():
    assert found(reply(), reply("A B")) == {("parsing/text", "worse")}


def test_a_refusal_blocks_only_if_the_old_image_answers():
    refused = Reply(Message(refusal="HTTP 400"))
    assert found(reply(), refused) == {("answers/refused", "worse")}
    assert found(refused, reply()) == {("answers/refused", "better")}
    assert found(refused, refused) == set()


def test_a_tool_call_that_comes_back_as_text_blocks_in_the_form_that_is_broken():
    old = replace(reply(), message=CALL, streamed=CALL)
    as_text = Message("<tool_call>...", finish_reason="stop")
    assert found(old, replace(old, message=as_text), prompt=WRITTEN) == {("parsing/tool-call", "worse")}
    assert found(old, replace(old, streamed=as_text), prompt=WRITTEN) == {
        ("parsing/tool-call-streamed", "worse")
    }
    assert found(replace(old, message=as_text), old, prompt=WRITTEN) == {("parsing/tool-call", "better")}


def test_a_renamed_reasoning_field_blocks_and_a_second_one_does_not():
    def with_keys(*keys):
        return replace(reply(), message=Message("b", "a", keys, finish_reason="stop"))

    old = with_keys("reasoning_content")
    assert found(old, with_keys("reasoning")) == {("parsing/reasoning", "worse")}
    assert found(old, with_keys("reasoning", "reasoning_content")) == set()


def test_a_stream_is_put_together_as_a_client_does():
    deltas = [
        {"role": "assistant"},
        {"tool_calls": [{"index": 0, "function": {"name": "get_weather"}}]},
        {"tool_calls": [{"index": 0, "function": {"arguments": '{"city":'}}]},
        {"tool_calls": [{"index": 0, "function": {"arguments": '"Paris"}'}}]},
    ]
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    chunks += [{"choices": [{"delta": {}, "finish_reason": "tool_calls"}]}]
    chunks += [{"choices": [], "usage": {"prompt_tokens": 3}}]
    body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    assert (
        read_reply(WRITTEN, {"status": 200, "body": f"{body}data: [DONE]\n"}, streamed=True).message == CALL
    )
    assert "[DONE]" in read_reply(WRITTEN, {"status": 200, "body": body}, streamed=True).message.refusal


def test_the_pairs_hold_the_differences_of_shared_tokens_only():
    (pair,) = pairs_to_show(
        [PLAIN], {"plain": reply()}, {"plain": reply("a c", shift=0.01, second=(3, -1, 2, -2))}
    )
    assert pair.differences == [0.01]
    assert not pair.is_same


def shifted(amount):
    return {"plain": reply(shift=amount)}


@pytest.mark.parametrize(
    ("dtype", "new", "again", "finer", "expected"),
    [
        ("bfloat16", 0.0, 0.0, None, None),
        ("float32", 0.001, 0.0, None, "changed"),
        ("float32", 0.01, 0.0, None, "worse"),
        ("float32", float("nan"), 0.0, None, "worse"),
        # The old image's batches show the rounding.
        ("bfloat16", 0.05, 0.04, None, "changed"),
        # They show none, and nothing else can tell.
        ("bfloat16", 0.05, 0.0, None, "noisy"),
        ("bfloat16", 0.3, 0.04, None, "worse"),
        # The finer dtype shows the rounding, and whether an error hides in it.
        ("bfloat16", 0.05, 0.0, ("float32", 0.04, 0.0401), "changed"),
        ("bfloat16", 0.05, 0.04, ("float32", 0.04, 0.07), "worse"),
        ("bfloat16", 0.12, 0.0, ("float32", 0.04, 0.04), "worse"),
        ("bfloat16", 0.05, 0.0, ("float16", 0.04, 0.048), "changed"),
        ("bfloat16", 0.05, 0.0, ("float16", 0.04, 0.07), "worse"),
    ],
)
def test_log_probabilities_may_differ_by_rounding_alone(dtype, new, again, finer, expected):
    run = numbers.FinerRun(finer[0], shifted(finer[1]), shifted(finer[2])) if finer else None
    finding = numbers.judge_numbers(shifted(0), shifted(again), shifted(new), dtype, run).finding
    assert (finding and finding.outcome) == expected
