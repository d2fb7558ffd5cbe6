"""Scores a server's tokens with plain transformers, in float32 on the CPU. It judges nothing.

The job is JSON in KILN_JOB, and the result is the last line printed.
"""

import json
import os
import sys
from importlib.metadata import entry_points
from typing import Any

import torch
import transformers
from packaging.version import Version

PARAMETERS_PER_THREAD = 300_000_000


def load(job: dict[str, Any]) -> tuple[Any, Any]:
    # transformers imports any vendor backend that it finds, and that needs the driver.
    for backend in entry_points(group="torch.backends"):
        sys.modules.setdefault(backend.module.partition(".")[0], None)  # type: ignore[arg-type]
    trust = {"trust_remote_code": job["trust_remote_code"]}
    dtype_key = "dtype" if Version(transformers.__version__) >= Version("4.56") else "torch_dtype"
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"], **trust)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        job["model"], attn_implementation="eager", **{dtype_key: torch.float32}, **trust
    )
    if template := job["chat_template"]:
        if os.path.isfile(template):
            with open(template, encoding="utf-8") as stream:
                template = stream.read()
        tokenizer.chat_template = template
    return tokenizer, model.eval()


def tokenise(tokenizer: Any, item: dict[str, Any]) -> list[int]:
    if not item["chat"]:
        return list(tokenizer(item["prompt"])["input_ids"])
    messages = [{"role": "user", "content": item["prompt"]}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return list(tokenizer(text, add_special_tokens=False)["input_ids"])


def log_probabilities(model: Any, prompt: list[int], tokens: list[int]) -> Any:
    """One row for each of `tokens`, given everything before it."""
    logits = model(torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits
    return logits[0, -len(tokens) :].float().log_softmax(-1)


def pick(rows: Any, item: dict[str, Any]) -> list[dict[int, float]]:
    return [
        {token: float(row[token]) for token in asked} for row, asked in zip(rows, item["asked"], strict=True)
    ]


def score(tokenizer: Any, model: Any, prompt: list[int], item: dict[str, Any]) -> dict[str, Any]:
    def decode(tokens: list[int]) -> str:
        return str(tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def decode_after_prompt(tokens: list[int]) -> str:
        """Some tokenizers drop the space that starts a text."""
        return decode(prompt + tokens)[len(decode(prompt)) :]

    tokens = item["tokens"]
    rows = log_probabilities(model, prompt, tokens)
    finite = rows.clamp(min=-1e4)
    entropy = -(rows.exp() * finite).sum(-1)
    best = rows.argmax(-1).tolist()
    agreed = next((position for position, token in enumerate(tokens) if token != best[position]), len(tokens))
    ends = model.generation_config.eos_token_id
    if not isinstance(ends, list):
        ends = [ends]
    ended = tokens[-1] in [tokenizer.eos_token_id, *ends]
    text_tokens = tokens[:-1] if ended else tokens
    return {
        "prompt_tokens": len(prompt),
        "text": decode_after_prompt(text_tokens),
        "ended": ended,
        "logprobs": pick(rows, item),
        "best": rows.max(-1).values.tolist(),
        "best_text": [tokenizer.decode([token]) for token in best],
        "best_answer": decode_after_prompt(best[: agreed + 1]),
        "entropy": float(entropy.sum()),
        "entropy_variance": float((rows.exp() * (finite + entropy[:, None]) ** 2).sum()),
    }


def round_everything(model: Any, dtype: Any) -> None:
    """Round the weights and every layer's output to `dtype`, still computing at float32's speed."""

    def rounded(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(rounded, value))
        return value.to(dtype).float() if torch.is_tensor(value) and value.is_floating_point() else value

    for parameter in model.parameters():
        parameter.copy_(rounded(parameter))
    for module in model.modules():
        module.register_forward_hook(lambda _module, _inputs, output: rounded(output))


def main(job: dict[str, Any]) -> list[dict[str, Any]]:
    torch.set_grad_enabled(False)
    cores = torch.get_num_threads()
    torch.set_num_threads(1)
    tokenizer, model = load(job)
    # A small model gains nothing from threads, and on a busy host they wait for each other at every operator.
    torch.set_num_threads(min(cores, 1 + model.num_parameters() // PARAMETERS_PER_THREAD))
    work = [(tokenise(tokenizer, item), item) for item in job["items"]]
    scores = [score(tokenizer, model, prompt, item) for prompt, item in work]
    # Rounding cannot be undone, so the finer dtype goes first.
    for dtype in ("float16", "bfloat16"):
        chosen = [number for number, (_, item) in enumerate(work) if item["dtype"] == dtype]
        if chosen:
            round_everything(model, getattr(torch, dtype))
        for number in chosen:
            prompt, item = work[number]
            scores[number]["rounded_logprobs"] = pick(log_probabilities(model, prompt, item["tokens"]), item)
    return scores


if __name__ == "__main__":
    print("\n" + json.dumps(main(json.loads(os.environ["KILN_JOB"]))))
