"""Make the model write a tool call and its reasoning word for word, so that even a small model meets the parsers."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vllm_kiln._util.plugin import serve_flags
from vllm_kiln.comparing.prompts import Prompt, chat, tool_prompts
from vllm_kiln.comparing.replies import read_reply
from vllm_kiln.proving.server import Server
from vllm_kiln.proving.written_answers import WEATHER_QUESTION, WEATHER_TOOL, reasoning_text, tool_call_text

_MOST_TOKENS = 200


def parser_prompts(server: Server, flags: serve_flags.Command) -> tuple[list[Prompt], list[str]]:
    """Return the prompts for the parsers that this server has, and a sentence about each that is left out."""
    prompts = []
    skipped = []
    tool_parser = flags.value("tool-call-parser")
    reasoning_parser = flags.value("reasoning-parser")
    written = []
    if tool_parser:
        prompts += tool_prompts()
        body = chat(WEATHER_QUESTION["content"], tools=[WEATHER_TOOL], tool_choice="auto")
        prompt = Prompt("written tool call", body, _MOST_TOKENS, "tool-call", is_also_streamed=True)
        written.append((tool_parser, replace(prompt, forced_text=tool_call_text(server, tool_parser) or "")))
    if reasoning_parser:
        prompt = Prompt(
            "written reasoning",
            chat(WEATHER_QUESTION["content"]),
            _MOST_TOKENS,
            "reasoning",
            is_also_streamed=True,
        )
        written.append(
            (reasoning_parser, replace(prompt, forced_text=reasoning_text(reasoning_parser) or ""))
        )
    for parser, prompt in written:
        if prompt.forced_text and _can_force(server, prompt):
            prompts.append(prompt)
        else:
            skipped.append(
                f"The parser {parser} met only the model's own answers: "
                "the old server could not be made to write a given text in that parser's format."
            )
    return prompts, skipped


def with_constraints(prompts: Sequence[Prompt], server: Server) -> list[Prompt]:
    """Each forced text becomes a constraint, in the words of this server's release."""
    if not any(prompt.forced_text for prompt in prompts):
        return list(prompts)
    knows_new_key = _knows_structured_outputs(server)
    constrained = []
    for prompt in prompts:
        choice = [prompt.forced_text]
        constraint: dict[str, Any] = {"guided_choice": choice}
        if knows_new_key:
            constraint = {"structured_outputs": {"choice": choice}}
        constrained.append(replace(prompt, body=prompt.body | constraint) if prompt.forced_text else prompt)
    return constrained


def _knows_structured_outputs(server: Server) -> bool:
    """A release that lacks the key ignores it or refuses it. No model would write this word by itself."""
    probe = Prompt("probe", {"prompt": "Hello", "structured_outputs": {"choice": ["qx7"]}}, max_tokens=4)
    (response,) = server.send([probe.request(server.model_name)])
    return read_reply(probe, response).message.content == "qx7"


def _can_force(server: Server, prompt: Prompt) -> bool:
    """A reasoning parser holds a constraint back while the model reasons, and some formats need special tokens."""
    (constrained,) = with_constraints([prompt], server)
    unparsed = {"tool_choice": "none"} if prompt.topic == "tool-call" else {}
    short = replace(constrained, max_tokens=6, body=constrained.body | unparsed)
    (response,) = server.send([short.request(server.model_name)])
    tokens = read_reply(short, response).tokens
    (decoded,) = server.send(
        [{"path": "/detokenize", "body": {"model": server.model_name, "tokens": tokens}}]
    )
    start = json.loads(decoded["body"]).get("prompt", "") if decoded["status"] == 200 else ""
    return bool(start.strip()) and prompt.forced_text.strip().startswith(start.strip())
