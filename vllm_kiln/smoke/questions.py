"""The requests that the smoke test makes. They keep to the API that vLLM has had since 0.6."""

from __future__ import annotations

import itertools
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
        body: dict[str, Any] = {
            "model": model,
            "max_tokens": self.max_tokens,
            "temperature": float(self.sampled),
        }
        # A model's generation_config.json may set any of these, and the reference knows none of them.
        body.update(top_p=self.top_p, top_k=self.top_k, min_p=0.0, repetition_penalty=1.0)
        if self.sampled:
            body.update(seed=self.seed, ignore_eos=True)
        if self.streamed:
            body.update(stream=True, stream_options={"include_usage": True})
        if not self.chat:
            return {
                "path": "/v1/completions",
                "body": {**body, "prompt": self.prompt, "logprobs": ALTERNATIVES},
            }
        body.update(
            messages=[{"role": "user", "content": self.prompt}], logprobs=True, top_logprobs=ALTERNATIVES
        )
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
