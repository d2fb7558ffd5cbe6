"""A team's own tests, as `--run` would run them."""

import os
from concurrent.futures import ThreadPoolExecutor

import openai

CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]


def ask(**options):
    with openai.OpenAI(max_retries=0) as client:
        create = client.chat.completions.create
        answer = create(
            model=os.environ["OPENAI_MODEL"], messages=CAPITAL, temperature=0, max_tokens=8, **options
        )
        return list(answer) if options.get("stream") else answer.choices[0]


def test_answers_that_are_streamed_at_once():
    with ThreadPoolExecutor(4) as pool:
        streams = list(pool.map(lambda _: ask(stream=True), range(4)))
    for chunks in streams:
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def test_tokens_are_text_as_in_production():
    choice = ask(logprobs=True)
    assert "".join(entry.token for entry in choice.logprobs.content).startswith(choice.message.content)
