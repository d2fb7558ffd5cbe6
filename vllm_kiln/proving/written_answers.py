"""What a model would write to call a tool or to reason. A parser can be tested with it, and no model need run."""

import json
from itertools import takewhile
from typing import Any

from vllm_kiln.proving.questions import BadReplyError
from vllm_kiln.proving.server import Server

TOOL_NAME = "get_weather"
ARGUMENTS = {"city": "Paris"}
WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": TOOL_NAME,
        "description": "Get the weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
WEATHER_QUESTION = {"role": "user", "content": "Will it rain in the capital of France?"}
THOUGHT = "The sky is grey"
ANSWER = "Take an umbrella"

_JSON = json.dumps(ARGUMENTS)
_CALL = json.dumps({"name": TOOL_NAME, "arguments": ARGUMENTS})
_FUNCTION = "<function=get_weather>\n<parameter=city>\nParis\n</parameter>\n</function>"
_DEEPSEEK = (
    "<|tool▁calls▁begin|><|tool▁call▁begin|>{}<|tool▁sep|>{}<|tool▁call▁end|><|tool▁calls▁end|>".replace(
        "|", "\N{FULLWIDTH VERTICAL LINE}"
    )
)
# Each format, and the parsers that read it.
_TOOL_CALLS = {
    f"<tool_call>\n{_CALL}\n</tool_call>": ("hermes", "granite4"),
    json.dumps({"name": TOOL_NAME, "parameters": ARGUMENTS}): ("llama3_json", "llama4_json"),
    f"[TOOL_CALLS][{_CALL}]": ("mistral",),
    '[get_weather(city="Paris")]': ("pythonic", "llama4_pythonic"),
    f"<tool_call>\n{_FUNCTION}\n</tool_call>": ("qwen3_coder", "qwen3_xml"),
    f"<seed:tool_call>\n{_FUNCTION}\n</seed:tool_call>": ("seed_oss",),
    _DEEPSEEK.format("function", f"get_weather\n```json\n{_JSON}\n```"): ("deepseek_v3",),
    _DEEPSEEK.format(TOOL_NAME, _JSON): ("deepseek_v31",),
    "<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>Paris</arg_value>\n</tool_call>": ("glm45",),
    "<tool_call>get_weather<arg_key>city</arg_key><arg_value>Paris</arg_value></tool_call>": ("glm47",),
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.get_weather:0<|tool_call_argument_begin|>"
    f"{_JSON}<|tool_call_end|><|tool_calls_section_end|>": ("kimi_k2",),
    '<minimax:tool_call>\n<invoke name="get_weather">\n<parameter name="city">Paris</parameter>\n</invoke>\n'
    "</minimax:tool_call>": ("minimax_m2",),
    f"<|tool_call|>[{_CALL}]": ("granite",),
    f"functools[{_CALL}]": ("phi4_mini_json",),
    f"[{_CALL}]": ("xlam",),
    f"<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{_JSON}<|call|>": (
        "openai",
    ),
}
_REASONING = {
    f"<think>\n{THOUGHT}\n</think>\n\n": (
        "deepseek_r1",
        "deepseek_v3",
        "ernie45",
        "glm45",
        "glm47",
        "kimi_k2",
        "minimax_m2",
        "nemotron_v3",
        "olmo3",
        "qwen3",
        "step3",
        "step3p5",
    ),
    f"[THINK]{THOUGHT}[/THINK]": ("mistral",),
    f"<seed:think>{THOUGHT}</seed:think>": ("seed_oss",),
    f"<|channel>thought\n{THOUGHT}<channel|>": ("gemma4",),
    f"Here is my thought process: {THOUGHT} Here is my response: ": ("granite",),
    f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant<|channel|>final<|message|>": (
        "openai_gptoss",
    ),
}


def tool_call_text(server: Server, parser: str) -> str | None:
    """A call of `WEATHER_TOOL` with `ARGUMENTS`. None if neither the template nor the table has the format."""
    return call_from_template(server) or call_from_table(parser)


def call_from_table(parser: str) -> str | None:
    return _look_up(_TOOL_CALLS, parser)


def call_from_template(server: Server) -> str | None:
    """A template writes an earlier call into the prompt as the model was trained to write it."""
    # Mistral's templates take only an id of nine letters and digits.
    call = {"id": "call00001", "type": "function", "function": {"name": TOOL_NAME, "arguments": _JSON}}
    try:
        prompt = _rendered(server)
        with_call = _rendered(server, {"role": "assistant", "content": "", "tool_calls": [call]})
        with_answer = _rendered(server, {"role": "assistant", "content": ANSWER})
        shared = list(takewhile(lambda pair: pair[0] == pair[1], zip(prompt, with_call, strict=False)))
        written = _decoded(server, with_call[len(shared) :])
        end_of_turn = _decoded(server, with_answer).rpartition(ANSWER)[2]
    except BadReplyError:  # Some templates refuse a chat that ends with the assistant.
        return None
    # The tool's description has its name too, but only a call has the city.
    is_call = TOOL_NAME in written and ARGUMENTS["city"] in written
    if not is_call or WEATHER_QUESTION["content"] in written:
        return None
    return written.removesuffix(end_of_turn)


def reasoning_text(parser: str) -> str | None:
    """`THOUGHT` as reasoning, and then `ANSWER`. None if the table lacks the parser's format."""
    thought = _look_up(_REASONING, parser)
    return thought + ANSWER if thought else None


def _look_up(formats: dict[str, tuple[str, ...]], parser: str) -> str | None:
    return next((text for text, parsers in formats.items() if parser in parsers), None)


def _rendered(server: Server, *answers: dict[str, Any]) -> list[int]:
    request = {
        "messages": [WEATHER_QUESTION, *answers],
        "tools": [WEATHER_TOOL],
        "add_generation_prompt": not answers,
    }
    return list(server.field_of("/tokenize", request, "tokens"))


def _decoded(server: Server, ids: list[int]) -> str:
    return str(server.field_of("/detokenize", {"tokens": ids}, "prompt"))
