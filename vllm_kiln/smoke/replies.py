"""Read a server's HTTP responses into one shape, whatever the endpoint."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from typing import Any

from vllm_kiln.smoke.questions import Question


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
    return f"HTTP {response['status']} {body}".strip() if response["status"] else f"no response ({body})"


def parse_reply(question: Question, response: dict[str, Any]) -> Reply:
    if response["status"] != 200:
        # A refusal follows from the test's own flags, such as a short context. It is no wrong answer.
        raise BadReplyError(describe(response), inconclusive=400 <= response["status"] < 500)
    try:
        chunks = _events(response["body"]) if question.streamed else [json.loads(response["body"])]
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


def _events(body: str) -> list[Any]:
    events = [line[5:].strip() for line in body.split("\n") if line.startswith("data:")]
    if events[-1:] != ["[DONE]"]:
        raise BadReplyError("the stream did not end with [DONE]")
    return [json.loads(event) for event in events[:-1]]


def _assemble(question: Question, chunks: list[Any]) -> Reply:
    text, reasoning, steps = "", "", []
    for chunk in chunks:
        if "error" in chunk:
            raise BadReplyError(f"the server reported an error: {str(chunk['error'])[:300]}")
        for choice in chunk["choices"]:
            scores = choice.get("logprobs") or {}
            if question.chat:
                message = choice["delta" if question.streamed else "message"]
                text += message.get("content") or ""
                reasoning += message.get("reasoning") or message.get("reasoning_content") or ""
                for entry in scores.get("content") or ():
                    others = {other["token"]: other["logprob"] for other in entry["top_logprobs"]}
                    steps.append(_step(entry["token"], entry["logprob"], others))
            else:
                text += choice["text"]
                columns = (scores.get(key) or () for key in ("tokens", "token_logprobs", "top_logprobs"))
                steps += [_step(*row) for row in zip(*columns, strict=True)]
    return Reply(question, text, tuple(steps), int(chunks[-1]["usage"]["prompt_tokens"]), reasoning)


def _step(token: str, logprob: float, others: dict[str, float]) -> Step:
    logprobs = {_token_id(name): float(value) for name, value in {**others, token: logprob}.items()}
    return Step(_token_id(token), logprobs)


def _token_id(name: str) -> int:
    prefix, _, number = name.partition(":")
    if prefix != "token_id" or not number.isdecimal():
        raise BadReplyError(f"the token {name!r} is not an id, despite --return-tokens-as-token-ids")
    return int(number)
