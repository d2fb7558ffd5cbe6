"""One trial of a server's speed: a single chat, and then several at once. The times are taken in its container."""

import random
from dataclasses import dataclass
from typing import Any

from vllm_kiln.comparing.noise import BETWEEN_TOKENS, FIRST_TOKEN, THROUGHPUT, Figure
from vllm_kiln.comparing.prompts import CHAT
from vllm_kiln.proving.questions import BadReplyError, events_of
from vllm_kiln.proving.server import Server

_WORDS = ("river", "stone", "boat", "dog", "town", "grass", "sun", "hill", "bread", "fish", "fire", "door")


@dataclass(frozen=True)
class Load:
    prompt_words: int
    new_tokens: int
    clients: int


# Each makes a trial last a second or two, so that the three servers meet the same machine.
ON_A_CPU = Load(prompt_words=16, new_tokens=8, clients=4)
ON_AN_ACCELERATOR = Load(prompt_words=192, new_tokens=128, clients=32)


def run_trial(server: Server, load: Load, number: int) -> dict[Figure, float]:
    """Trial `number` is the same on every server. It lacks the figures of requests that failed."""
    words = random.Random(number)
    figures = {}
    (alone,) = server.send([_request(server, load, words)])
    tokens = _tokens_in(alone)
    if tokens > 1 and alone["last_byte"] > alone["first_byte"]:
        # vLLM sends nothing of a stream before it has the first token.
        figures[FIRST_TOKEN] = alone["first_byte"]
        figures[BETWEEN_TOKENS] = (alone["last_byte"] - alone["first_byte"]) / (tokens - 1)
    together = server.send([_request(server, load, words) for _ in range(load.clients)])
    counts = list(map(_tokens_in, together))
    if all(counts):
        figures[THROUGHPUT] = sum(counts) / max(response["last_byte"] for response in together)
    return figures


def _request(server: Server, load: Load, words: random.Random) -> dict[str, Any]:
    """No two prompts start alike, so the prefix cache does not answer for the model."""
    text = " ".join(words.choices(_WORDS, k=load.prompt_words))
    body = {
        "model": server.model_name,
        "messages": [{"role": "user", "content": text}],
        "max_tokens": load.new_tokens,
        "ignore_eos": True,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    return {"path": CHAT, "body": body}


def _tokens_in(response: dict[str, Any]) -> int:
    try:
        return int(events_of(response["body"])[-1]["usage"]["completion_tokens"])
    except (BadReplyError, ValueError, LookupError, TypeError):
        return 0
