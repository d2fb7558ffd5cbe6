"""The smoke test's requests, in the API that vLLM has had since 0.6, and their replies in one shape."""

import itertools
import json
import math
from dataclasses import dataclass
from typing import Any

# For base models, which have no template of their own.
MINIMAL_CHAT_TEMPLATE = "{% for message in messages %}Question: {{ message['content'] }} {% endfor %}Answer:"
ALTERNATIVES = 5
_STORY = (
    "the old man walked down to the river and sat on a stone to watch the boats go by while his dog ran "
    "along the bank and the children from the town came out to play in the long grass until the sun went "
    "down behind the hills and then they all went home to eat bread and fish by the fire and talk about how"
)
_OPENING = "The name of the ship is Blue Tiger. One day"
_ENDINGS = ("it was. The name of the ship is", "it was. The colour in the name of the ship is")
_MOST_TOKENS_PER_WORD = 1.3


@dataclass(frozen=True)
class Question:
    prompt: str
    max_tokens: int
    chat: bool = False
    streamed: bool = False
    sampled: bool = False
    seed: int | None = None
    top_k: int = -1
    top_p: float = 1.0

    @property
    def filtered(self) -> bool:
        return self.top_k > 0 or self.top_p < 1

    def request(self, model: str) -> dict[str, Any]:
        body = {"model": model, "max_tokens": self.max_tokens, "temperature": float(self.sampled)}
        # A model's generation_config.json may set any of these, and the reference knows none of them.
        body.update(top_p=self.top_p, top_k=self.top_k, min_p=0.0, repetition_penalty=1.0)
        if self.sampled:
            body.update(seed=self.seed, ignore_eos=True)
        if self.streamed:
            body.update(stream=True, stream_options={"include_usage": True})
        if not self.chat:
            body.update(prompt=self.prompt, logprobs=ALTERNATIVES)
            return {"path": "/v1/completions", "body": body}
        messages = [{"role": "user", "content": self.prompt}]
        body.update(messages=messages, logprobs=True, top_logprobs=ALTERNATIVES)
        return {"path": "/v1/chat/completions", "body": body}


CHAT = Question("What is the capital of France?", 16, chat=True)


# The questions of one check are sent at the same time.
QUESTIONS: dict[str, tuple[Question, ...]] = {
    "chat": (CHAT,),
    "completion": (Question("The three primary colours are red,", 10),),
    "streaming": (Question("Name two planets.", 10, chat=True, streamed=True),),
    "sampling": tuple(
        Question("Yesterday I met a", 10, sampled=True, seed=seed) for seed in (1, 2, None, None)
    ),
    # Apart from the others: a seed anywhere in the batch keeps vLLM from its accelerated sampler.
    "top-k-top-p": (
        Question("Last summer we went to", 8, sampled=True, top_k=2, top_p=0.95),
        Question("In the garden there was a", 8, sampled=True, top_k=40, top_p=0.2),
    ),
    # Unequal lengths, so that requests leave the batch at different steps.
    "concurrency": (
        Question("Water boils at a temperature of", 6),
        Question("Monday, Tuesday,", 12),
        Question("She opened the door of the small wooden house at the end of the road and saw a", 9),
        Question("To make a cup of tea, first you", 11, streamed=True),
    ),
}


def long_questions(block_size: int, max_model_len: int) -> tuple[Question, ...]:
    """Prompts that overflow a cache block and ask about their own start; the second hits the prefix cache.

    There are none if the context is too short for them, as in unpaged mode, where one block is all of it.
    """
    words = max(block_size, 48)
    if words * _MOST_TOKENS_PER_WORD + 40 > max_model_len:
        return ()
    story = " ".join(itertools.islice(itertools.cycle(_STORY.split()), words))
    return tuple(Question(f"{_OPENING} {story} {ending}", 6) for ending in _ENDINGS)


class CheckError(Exception):
    """It fails the running check. An inconclusive one says nothing of the image."""

    def __init__(self, detail: str, *, inconclusive: bool = False) -> None:
        super().__init__(detail)
        self.inconclusive = inconclusive


class BadReplyError(CheckError):
    """The response is not a usable answer."""


@dataclass(frozen=True)
class Step:
    """A generated token, with the log-probabilities of it and of its likeliest alternatives."""

    token: int
    logprobs: dict[int, float]


@dataclass(frozen=True)
class Reply:
    question: Question
    text: str
    steps: tuple[Step, ...]
    prompt_tokens: int
    reasoning: str = ""


def describe(response: dict[str, Any]) -> str:
    body = " ".join(response["body"].split())[:300]
    if not response["status"]:
        return f"no response ({body})"
    return f"HTTP {response['status']} {body}".strip()


def parse_reply(question: Question, response: dict[str, Any]) -> Reply:
    if response["status"] != 200:
        # A refusal follows from the test's own flags, such as a short context. It is no wrong answer.
        raise BadReplyError(describe(response), inconclusive=400 <= response["status"] < 500)
    try:
        chunks = events_of(response["body"]) if question.streamed else [json.loads(response["body"])]
        reply = _assemble(question, chunks)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise BadReplyError(f"not an OpenAI-style answer ({error!r}): {describe(response)}") from None
    if not reply.text and not reply.reasoning:
        raise BadReplyError("the text is empty")
    if not 0 < len(reply.steps) <= question.max_tokens:
        raise BadReplyError(
            f"{len(reply.steps)} scored tokens came back, for max_tokens {question.max_tokens}"
        )
    if not all(math.isfinite(value) for step in reply.steps for value in step.logprobs.values()):
        raise BadReplyError("a log-probability is not a finite number")
    return reply


def events_of(body: str) -> list[Any]:
    events = [line[5:].strip() for line in body.split("\n") if line.startswith("data:")]
    if events[-1:] != ["[DONE]"]:
        raise BadReplyError("the stream did not end with [DONE]")
    return [json.loads(event) for event in events[:-1]]


def _assemble(question: Question, chunks: list[Any]) -> Reply:
    text = ""
    reasoning = ""
    steps = []
    for chunk in chunks:
        if "error" in chunk:
            raise BadReplyError(f"the server reported an error: {str(chunk['error'])[:300]}")
        for choice in chunk["choices"]:
            steps += steps_of(choice, is_chat=question.chat)
            if question.chat:
                message = choice["delta" if question.streamed else "message"]
                text += message.get("content") or ""
                reasoning += message.get("reasoning") or message.get("reasoning_content") or ""
            else:
                text += choice["text"]
    return Reply(question, text, tuple(steps), int(chunks[-1]["usage"]["prompt_tokens"]), reasoning)


def steps_of(choice: dict[str, Any], *, is_chat: bool) -> list[Step]:
    scores = choice.get("logprobs") or {}
    if not is_chat:
        columns = (scores.get(key) or () for key in ("tokens", "token_logprobs", "top_logprobs"))
        return [_step(*row) for row in zip(*columns, strict=True)]
    steps = []
    for entry in scores.get("content") or ():
        others = {other["token"]: other["logprob"] for other in entry["top_logprobs"]}
        steps.append(_step(entry["token"], entry["logprob"], others))
    return steps


def _step(token: str, logprob: float, others: dict[str, float]) -> Step:
    logprobs = {_token_id(name): float(value) for name, value in {**others, token: logprob}.items()}
    return Step(_token_id(token), logprobs)


def _token_id(name: str) -> int:
    prefix, _, number = name.partition(":")
    if prefix != "token_id" or not number.isdecimal():
        raise BadReplyError(f"the token {name!r} is not an id, despite --return-tokens-as-token-ids")
    return int(number)
