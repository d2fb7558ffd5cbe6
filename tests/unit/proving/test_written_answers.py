"""Taking a tool call out of a chat template, and judging what a parser made of it."""

import json

import pytest

from vllm_kiln.proving.front_end import NoRouteError, Reading
from vllm_kiln.proving.front_end_checks import check_reasoning_parser, check_tool_parser
from vllm_kiln.proving.questions import BadReplyError
from vllm_kiln.proving.written_answers import ANSWER, THOUGHT, call_from_table, tool_call_text

CALL = {"function": {"name": "get_weather", "arguments": '{"city":"Paris"}'}}
READING = Reading(
    transformers="5",
    architectures=[],
    quantisations=[],
    unloaded_plugins=[],
    has_render_server=True,
    tool_parser="hermes",
    chooses_tools=True,
    reasoning_parser="qwen3",
)


class FakeServer:
    """Each character is a token. `parse` gives the message for a text."""

    model_name = "model"

    def __init__(self, write_call=lambda call: "", parse=None):
        self.write_call = write_call
        self.parse = parse

    def field_of(self, path, request, key):
        if path == "/detokenize":
            return "".join(map(chr, request["tokens"]))
        return list(map(ord, self.template(request)))

    def template(self, request):
        text = json.dumps(request["tools"])
        for message in request["messages"]:
            calls = "".join(self.write_call(call["function"]) for call in message.get("tool_calls", ()))
            text += f"<{message['role']}>{message['content']}{calls}<end>"
        return f"{text}<assistant>" if request["add_generation_prompt"] else text

    def send(self, requests):
        (request,) = requests
        if request["path"].endswith("/render"):
            return [{"status": 200, "body": '{"token_ids": [1]}'}]
        if request["path"] == "/tokenize":
            return [
                {"status": 200, "body": json.dumps({"tokens": list(map(ord, request["body"]["prompt"]))})}
            ]
        if self.parse is None:
            return [{"status": 404, "body": ""}]
        text = "".join(map(chr, request["body"]["generate_response"]["choices"][0]["token_ids"]))
        return [{"status": 200, "body": json.dumps({"choices": [{"message": self.parse(text)}]})}]


def refuse(_):
    raise BadReplyError("HTTP 400")


def test_the_templates_own_call_comes_first_and_has_no_end_of_turn():
    server = FakeServer(lambda call: f"CALL {call['name']} {call['arguments']}")
    assert tool_call_text(server, "hermes") == 'CALL get_weather {"city": "Paris"}'


@pytest.mark.parametrize("write_call", [lambda call: "", refuse])
def test_the_table_serves_a_template_that_writes_no_call(write_call):
    assert tool_call_text(FakeServer(write_call), "hermes") == call_from_table("hermes")


def test_an_unknown_format_is_skipped():
    reading = READING.model_copy(update={"tool_parser": "ours", "reasoning_parser": "ours"})
    assert check_tool_parser(FakeServer(), reading).status == "skipped"
    assert check_reasoning_parser(FakeServer(), reading).status == "skipped"


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ({"tool_calls": [CALL]}, "passed"),
        ({"content": "get_weather Paris"}, "failed"),
        ({"tool_calls": [CALL, CALL]}, "failed"),
        ({"tool_calls": [{"function": {"name": "get_weather", "arguments": '{"city":'}}]}, "failed"),
    ],
)
def test_a_parser_must_give_that_one_call(message, status):
    assert check_tool_parser(FakeServer(parse=lambda _: message), READING).status == status


def test_a_model_that_always_reasons_calls_after_its_reasoning():
    def parse(text):
        return {"tool_calls": [CALL]} if "</think>" in text else {"reasoning": text}

    assert check_tool_parser(FakeServer(parse=parse), READING).status == "passed"


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ({"reasoning": THOUGHT, "content": f"\n{ANSWER}"}, "passed"),
        ({"reasoning": THOUGHT, "content": f"</think>{ANSWER}"}, "failed"),
        ({"content": ANSWER}, "failed"),
    ],
)
def test_reasoning_must_be_kept_apart_from_the_answer(message, status):
    assert check_reasoning_parser(FakeServer(parse=lambda _: message), READING).status == status


def test_a_release_with_no_route_for_parsers_is_not_taken_for_a_wrong_one():
    with pytest.raises(NoRouteError, match="derender"):
        check_tool_parser(FakeServer(), READING)
