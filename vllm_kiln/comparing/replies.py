"""Ask one server the prompts, and read its replies into values that can be compared."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from vllm_kiln.comparing.prompts import Prompt
from vllm_kiln.proving.questions import BadReplyError, Step, describe, events_of, steps_of
from vllm_kiln.proving.server import Server

_PROMPTS_PER_CALL = 4
# Only so many tokens of an answer keep their scores, which bounds the tool's memory.
_SCORED_TOKENS = 32
_REASONING_KEYS = ("reasoning", "reasoning_content")


@dataclass(frozen=True)
class Message:
    """What a client gets, after the server's parsers."""

    content: str = ""
    reasoning: str = ""
    reasoning_keys: tuple[str, ...] = ()
    """The fields that held the reasoning. Clients read one of them by name."""
    calls: tuple[tuple[str, str], ...] = ()
    """The name and the arguments of each tool call."""
    finish_reason: str = ""
    refusal: str = ""
    """Why there is no message."""

    def __str__(self) -> str:
        if self.refusal:
            return self.refusal
        reasoning = [f"[{' and '.join(self.reasoning_keys)}: {self.reasoning}]"] if self.reasoning else []
        calls = [f"[call: {name}({arguments})]" for name, arguments in self.calls]
        return " ".join(filter(None, [*reasoning, self.content, *calls]))


@dataclass(frozen=True)
class Reply:
    message: Message
    streamed: Message | None = None
    prompt_ids: tuple[int, ...] | None = None
    """None if the server does not tokenize on request."""
    prompt_length: int = 0
    tokens: tuple[int, ...] = ()
    steps: tuple[Step, ...] = field(default=(), repr=False)

    def read_the_same_prompt_as(self, other: "Reply") -> bool:
        has_both = self.prompt_ids is not None and other.prompt_ids is not None
        return self.prompt_length == other.prompt_length and (
            not has_both or self.prompt_ids == other.prompt_ids
        )


Replies = dict[str, Reply]


def ask_all(
    server: Server, prompts: Sequence[Prompt], on_progress: Callable[[int], object], *, in_turn: bool = True
) -> Replies:
    """Asked in turn, a server computes the same numbers each time. Asked together, its rounding varies."""
    replies: Replies = {}
    for start in range(0, len(prompts), _PROMPTS_PER_CALL):
        on_progress(start)
        replies |= dict(_ask(server, prompts[start : start + _PROMPTS_PER_CALL], in_turn))
    return replies


def _ask(server: Server, prompts: Sequence[Prompt], in_turn: bool) -> Iterator[tuple[str, Reply]]:
    model = server.model_name
    tokenized = server.send([prompt.tokenize_request(model) for prompt in prompts])
    whole = server.send([prompt.request(model) for prompt in prompts], in_turn=in_turn)
    to_stream = {
        prompt.name: prompt.request(model, streamed=True) for prompt in prompts if prompt.is_also_streamed
    }
    responses = server.send(list(to_stream.values()), in_turn=in_turn) if to_stream else []
    streamed = dict(zip(to_stream, responses, strict=True))
    for prompt, ids, response in zip(prompts, tokenized, whole, strict=True):
        reply = replace(read_reply(prompt, response), prompt_ids=_prompt_ids(ids))
        if prompt.name in streamed:
            reply = replace(reply, streamed=read_reply(prompt, streamed[prompt.name], streamed=True).message)
        yield prompt.name, reply


def _prompt_ids(response: dict[str, Any]) -> tuple[int, ...] | None:
    with suppress(ValueError, LookupError, TypeError):
        return tuple(json.loads(response["body"])["tokens"])
    return None


def read_reply(prompt: Prompt, response: dict[str, Any], *, streamed: bool = False) -> Reply:
    if response["status"] != 200:
        return Reply(Message(refusal=describe(response)))
    try:
        chunks = events_of(response["body"]) if streamed else [json.loads(response["body"])]
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        steps = [step for choice in choices for step in steps_of(choice, is_chat=prompt.is_chat)]
        return Reply(
            _join(choices),
            prompt_length=int(chunks[-1]["usage"]["prompt_tokens"]),
            tokens=tuple(step.token for step in steps),
            steps=tuple(steps[:_SCORED_TOKENS]),
        )
    except (BadReplyError, ValueError, LookupError, TypeError, AttributeError) as error:
        return Reply(Message(refusal=f"not an OpenAI-style answer ({error!r}): {describe(response)}"))


def _join(choices: Sequence[dict[str, Any]]) -> Message:
    """Put a message together as a client does. One that is not streamed has a single part."""
    content = ""
    reasonings = dict.fromkeys(_REASONING_KEYS, "")
    calls: dict[int, tuple[str, str]] = {}
    for choice in choices:
        part = choice.get("message") or choice.get("delta") or {}
        content += part.get("content") or choice.get("text") or ""
        for key in _REASONING_KEYS:
            reasonings[key] += part.get(key) or ""
        for place, call in enumerate(part.get("tool_calls") or ()):
            index = call.get("index", place)
            name, arguments = calls.get(index, ("", ""))
            function = call.get("function") or {}
            calls[index] = (
                name + (function.get("name") or ""),
                arguments + (function.get("arguments") or ""),
            )
    return Message(
        content=content.strip(),
        reasoning=max(reasonings.values(), key=len).strip(),
        reasoning_keys=tuple(key for key, text in reasonings.items() if text.strip()),
        calls=tuple((name, _in_one_form(arguments)) for name, arguments in calls.values()),
        finish_reason=choices[-1].get("finish_reason") or "",
    )


def _in_one_form(arguments: str) -> str:
    """White space and the order of keys mean nothing in JSON."""
    try:
        return json.dumps(json.loads(arguments), sort_keys=True, ensure_ascii=False)
    except (ValueError, RecursionError):
        return arguments
