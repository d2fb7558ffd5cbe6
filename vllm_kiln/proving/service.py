"""Try the service around the model: its metrics, structured output, and the parsers that its flags switch on."""

import json
import re
from dataclasses import dataclass
from typing import Any

from vllm_kiln.evidence.records import Check, failed, passed, skipped
from vllm_kiln.proving.questions import CHAT, BadReplyError, describe
from vllm_kiln.proving.server import Server

_SAMPLE = re.compile(r"^([a-zA-Z_:][\w:]*)(?:\{.*\})? [-+\w.]+", re.MULTILINE)
# No model would write this by itself, so only a constraint that works can give it.
_FORCED = {"code": "qx7"}
# It has no `additionalProperties`, which a backend of vLLM 0.6 cannot read.
_SCHEMA = {
    "type": "object",
    "properties": {"code": {"type": "string", "enum": ["qx7"]}},
    "required": ["code"],
}
_TOOL = {"name": "look_up", "description": "Look a code up.", "parameters": _SCHEMA, "strict": True}
_STILL_REASONING = "the request was accepted, but the model was still reasoning when its tokens ran out"


@dataclass(frozen=True)
class _Choice:
    text: str
    reasoning: str
    calls: list[dict[str, Any]]
    was_cut_short: bool

    @property
    def is_still_reasoning(self) -> bool:
        return bool(self.reasoning) and self.was_cut_short and not (self.text or self.calls)


def check_metrics(server: Server, *, logs_statistics: bool) -> Check:
    (response,) = server.send([{"path": "/metrics", "body": None}])
    if response["status"] != 200:
        return failed("metrics", f"/metrics gave {describe(response)}")
    names = set(_SAMPLE.findall(response["body"]))
    own = [name for name in names if name.startswith("vllm")]
    if logs_statistics and not own:
        return failed("metrics", f"/metrics has none of vLLM's metrics: {describe(response)}")
    return passed("metrics", f"/metrics has {len(names)} metrics, and {len(own)} of them are vLLM's")


def check_structured_output(server: Server) -> Check:
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": _SCHEMA}}
    choice = _chat(server, response_format=response_format, max_tokens=24)
    if choice.is_still_reasoning:
        return skipped("structured-output", _STILL_REASONING)
    if not _is_forced(choice.text, was_cut_short=choice.was_cut_short):
        return failed("structured-output", f"{choice.text!r} does not fit a schema that requires {_FORCED}")
    return passed("structured-output", f"{choice.text!r} fits its JSON schema")


def check_tool_calls(server: Server, parser: str, *, chooses_by_itself: bool) -> Check:
    tools = [{"type": "function", "function": _TOOL}]
    if chooses_by_itself:
        # A small model need not call the tool. The parser must still take the request, and read the answer.
        _chat(server, tools=tools, tool_choice="auto", max_tokens=8)
    named = {"type": "function", "function": {"name": _TOOL["name"]}}
    choice = _chat(server, tools=tools, tool_choice=named, max_tokens=64)
    if choice.is_still_reasoning:
        return skipped("tool-calls", _STILL_REASONING)
    for call in choice.calls:
        if call["name"] == _TOOL["name"] and _is_forced(
            call["arguments"], was_cut_short=choice.was_cut_short
        ):
            return passed("tool-calls", f"with the parser {parser}, a strict tool was called with {_FORCED}")
    given = choice.calls or repr(choice.text)
    return failed("tool-calls", f"with the parser {parser}, a call of {_TOOL['name']} came back as {given}")


def check_reasoning(server: Server, parser: str) -> Check:
    choice = _chat(server, max_tokens=32, chat_template_kwargs={})
    if not (choice.text or choice.reasoning):
        return failed("reasoning", f"the parser {parser} left neither reasoning nor an answer")
    if re.search(r"</?think>", choice.text):
        return failed("reasoning", f"the parser {parser} left the reasoning in the answer: {choice.text!r}")
    return passed(
        "reasoning", f"the parser {parser} gave {choice.reasoning!r} and the answer {choice.text!r}"
    )


def _is_forced(text: str, *, was_cut_short: bool) -> bool:
    """JSON allows any amount of white space, and a small model may spend its tokens on that."""
    written = "".join(text.split())
    start = json.dumps(_FORCED, separators=(",", ":")).removesuffix("}")
    if was_cut_short:
        return bool(written) and (start.startswith(written) or written.startswith(start))
    return written.startswith(start) and written.endswith("}")


def _chat(server: Server, **request: Any) -> _Choice:
    body = {
        "model": server.model_name,
        "messages": [{"role": "user", "content": CHAT.prompt}],
        "temperature": 0,
        # A constraint applies only after the reasoning. Templates use these two names to leave that out.
        "chat_template_kwargs": {"enable_thinking": False, "thinking": False},
        **request,
    }
    (response,) = server.send([{"path": "/v1/chat/completions", "body": body}])
    if response["status"] != 200:
        raise BadReplyError(describe(response))
    try:
        choice = json.loads(response["body"])["choices"][0]
        message = choice["message"]
        return _Choice(
            text=message.get("content") or "",
            reasoning=message.get("reasoning") or message.get("reasoning_content") or "",
            calls=[call["function"] for call in message.get("tool_calls") or ()],
            was_cut_short=choice["finish_reason"] == "length",
        )
    except (ValueError, LookupError, TypeError, AttributeError):
        raise BadReplyError(f"not an OpenAI-style answer: {describe(response)}") from None
