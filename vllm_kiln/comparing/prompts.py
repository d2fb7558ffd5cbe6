"""The requests that both images answer: the built-in ones, or a team's file in the OpenAI batch format."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from vllm_kiln._util.user_files import pasted_text_remedy, read_text
from vllm_kiln.errors import UsageError, first_problems
from vllm_kiln.proving.written_answers import TOOL_NAME, WEATHER_QUESTION, WEATHER_TOOL

Topic = Literal["text", "tool-call", "structured-output", "reasoning"]
CHAT = "/v1/chat/completions"
COMPLETION = "/v1/completions"
MOST_PROMPTS = 500
MOST_TOKENS = 512
_LARGEST_REQUEST = 200_000
_USUAL_TOKENS = 64
_ALTERNATIVES = 5
# With these, the likeliest token is always the one that is chosen.
_NO_PENALTIES = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
# The comparison decides these itself.
_REPLACED_KEYS = {
    *("model", "n", "best_of", "echo", "stream", "stream_options"),
    *("temperature", "top_p", "top_k", "min_p", "logprobs", "top_logprobs", "prompt_logprobs"),
    *("max_tokens", "max_completion_tokens"),
}
_EXAMPLE = (
    '{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", '
    '"body": {"messages": [{"role": "user", "content": "Hello"}]}}'
)


@dataclass(frozen=True)
class Prompt:
    name: str
    body: dict[str, Any]
    max_tokens: int = 16
    topic: Topic = "text"
    is_also_streamed: bool = False
    forced_text: str = ""
    """The model is made to write exactly this, so that the server's parsers get the same input in both images."""

    @property
    def is_chat(self) -> bool:
        return "messages" in self.body

    @property
    def takes_likeliest_token(self) -> bool:
        """Whether no penalty, bias or constraint stands between the model's scores and the answer."""
        has_no_penalty = _NO_PENALTIES.items() <= self.body.items()
        is_steered = self.body.keys() & {"logit_bias", "allowed_token_ids", "bad_words", "min_tokens"}
        return has_no_penalty and self.topic == "text" and not is_steered

    @property
    def text(self) -> str:
        """What a reader would call the question."""
        question = self.body["messages"][-1].get("content") if self.is_chat else self.body["prompt"]
        return question if isinstance(question, str) else json.dumps(question, ensure_ascii=False)

    def request(self, model: str, *, streamed: bool = False) -> dict[str, Any]:
        body = {**self.body, "model": model, "max_tokens": self.max_tokens, "temperature": 0}
        if streamed:
            body.update(stream=True, stream_options={"include_usage": True})
        elif self.is_chat:
            body.update(logprobs=True, top_logprobs=_ALTERNATIVES)
        else:
            body.update(logprobs=_ALTERNATIVES)
        return {"path": CHAT if self.is_chat else COMPLETION, "body": body}

    def tokenize_request(self, model: str) -> dict[str, Any]:
        rendered_keys = ("prompt", "messages", "tools", "chat_template_kwargs", "add_generation_prompt")
        body = {key: self.body[key] for key in rendered_keys if key in self.body}
        return {"path": "/tokenize", "body": {**body, "model": model}}


@dataclass(frozen=True)
class PromptSet:
    prompts: tuple[Prompt, ...]
    digest: str = ""
    """Of a team's file. The built-in prompts have none."""


def chat(*turns: str, **more: Any) -> dict[str, Any]:
    """The turns are the user's and the assistant's by turns."""
    messages = [
        {"role": "assistant" if place % 2 else "user", "content": turn} for place, turn in enumerate(turns)
    ]
    return {"messages": messages, **_NO_PENALTIES, **more}


def _completion(text: str) -> dict[str, Any]:
    return {"prompt": text, **_NO_PENALTIES}


def _with_system(instruction: str, body: dict[str, Any]) -> dict[str, Any]:
    return {**body, "messages": [{"role": "system", "content": instruction}, *body["messages"]]}


_NOTICE = (
    "The night train to Lisbon leaves from platform nine at 21:40. Passengers with bicycles board at the rear. "
    "The dining car closes at midnight, and opens again an hour before the border. Tickets that were bought on "
    "Tuesday are valid until Friday. From which platform does the train leave?"
)
_COLOUR_SCHEMA = {
    "type": "object",
    "properties": {"colour": {"type": "string", "enum": ["red", "green", "blue"]}},
    "required": ["colour"],
}
_COLOUR_FORMAT = {"type": "json_schema", "json_schema": {"name": "colour", "schema": _COLOUR_SCHEMA}}
BUILT_IN = PromptSet(
    (
        Prompt("fact", chat("Why does ice float on water?"), is_also_streamed=True),
        Prompt(
            "system message", _with_system("You answer in one sentence.", chat("What is a lighthouse for?"))
        ),
        Prompt(
            "several turns", chat("My cat is called Miso.", "That is a nice name.", "What is my cat called?")
        ),
        Prompt("reading", chat(_NOTICE)),
        Prompt("other scripts", chat("Translate into English: 今天的天气很好。 Ça va très bien.")),
        # A model's generation_config.json or a flag may set a penalty, and a new release may apply it otherwise.
        Prompt("the server's defaults", {"messages": [{"role": "user", "content": "List some fruits."}]}),
        Prompt("story", _completion("The ferry had already left when Ines reached the harbour, so she")),
        Prompt("code", _completion('def is_even(number):\n    """Return whether')),
        Prompt("numbers", _completion("12 + 7 = 19\n30 + 45 = 75\n61 + 18 ="), is_also_streamed=True),
        Prompt(
            "JSON schema",
            chat("Which colour is grass? Answer in JSON.", response_format=_COLOUR_FORMAT),
            max_tokens=24,
            topic="structured-output",
            is_also_streamed=True,
        ),
    )
)


def tool_prompts() -> list[Prompt]:
    """For a server that has a tool parser."""
    named = {"type": "function", "function": {"name": TOOL_NAME}}
    template = Prompt("", {}, max_tokens=32, topic="tool-call", is_also_streamed=True)
    return [
        replace(
            template,
            name=name,
            body=chat(WEATHER_QUESTION["content"], tools=[WEATHER_TOOL], tool_choice=choice),
        )
        for name, choice in (("named tool", named), ("required tool", "required"), ("optional tool", "auto"))
    ]


def read_prompts(path: Path) -> PromptSet:
    text = read_text(path)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not 0 < len(lines) <= MOST_PROMPTS:
        raise UsageError(
            f"{path} has {len(lines)} lines, and a comparison takes 1 to {MOST_PROMPTS} requests.",
            f"Put one request on each line, as in: {_EXAMPLE}",
        )
    prompts: dict[str, Prompt] = {}
    problems = []
    for number, line in lines:
        try:
            prompt = _read_line(line, number)
            if prompt.name in prompts:
                raise ValueError(f"an earlier line has the custom_id {prompt.name!r} too.")
            prompts[prompt.name] = prompt
        except ValueError as error:
            problems.append(f"line {number}: {error}")
    if problems:
        remedy = f"Put one request on each line, as in: {_EXAMPLE}"
        raise UsageError("\n".join(first_problems(path, problems)), remedy)
    first, *others = prompts.values()
    contents = [[prompt.name, prompt.body, prompt.max_tokens] for prompt in prompts.values()]
    digest = hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()
    return PromptSet((replace(first, is_also_streamed=True), *others), digest)


def _read_line(line: str, number: int) -> Prompt:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        raise ValueError(f"it is not one whole JSON object. {pasted_text_remedy(line)}".strip()) from None
    body = entry.get("body") if isinstance(entry, dict) else None
    if not isinstance(body, dict):
        raise ValueError('it has no "body" with the request.')
    if len(json.dumps(body)) > _LARGEST_REQUEST:
        raise ValueError(f"its request is larger than {_LARGEST_REQUEST // 1000} kB.")
    _check_route(entry.get("url"), body)
    max_tokens = body.get("max_completion_tokens") or body.get("max_tokens") or _USUAL_TOKENS
    if type(max_tokens) is not int or max_tokens < 1:
        raise ValueError("max_tokens must be a positive whole number.")
    topic = _topic_of(body)
    kept = {key: value for key, value in body.items() if key not in _REPLACED_KEYS}
    name = str(entry.get("custom_id", f"line {number}"))
    return Prompt(name, _NO_PENALTIES | kept, min(max_tokens, MOST_TOKENS), topic, topic != "text")


def _check_route(url: object, body: dict[str, Any]) -> None:
    messages = body.get("messages")
    if url not in (CHAT, COMPLETION):
        raise ValueError(f'its "url" must be {CHAT} or {COMPLETION}.')
    if url == COMPLETION and (not isinstance(body.get("prompt"), str) or "messages" in body):
        raise ValueError(f'a request to {COMPLETION} needs one text as its "prompt", and no "messages".')
    is_conversation = isinstance(messages, list) and all(isinstance(turn, dict) for turn in messages)
    if url == CHAT and not (is_conversation and messages):
        raise ValueError(f'a request to {CHAT} needs a list of "messages".')


def _topic_of(body: dict[str, Any]) -> Topic:
    if body.get("tools"):
        return "tool-call"
    constraints = [key for key in body if key.startswith("guided_") or key == "structured_outputs"]
    if constraints or body.get("response_format") not in (None, {"type": "text"}):
        return "structured-output"
    return "text"
