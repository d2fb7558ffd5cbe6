"""Answer questions with plain transformers. The job is JSON in the first argument, and the result is printed."""

import json
import sys

import torch
import transformers

from vllm_kiln.in_image import reference_scores as reference

STORED_CANDIDATES = 12


def answer(tokenizer, model, question):
    prompt = reference.tokenise(tokenizer, question)
    whole = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=question["max_tokens"])
    tokens = whole[0, len(prompt) :].tolist()
    values, candidates = reference.log_probabilities(model, prompt, tokens).topk(STORED_CANDIDATES)
    rows = zip(candidates.tolist(), values.double().round(decimals=5).tolist(), strict=True)
    return {
        "prompt": question["prompt"],
        "chat": question["chat"],
        "prompt_ids": prompt,
        "text": tokenizer.decode(tokens, skip_special_tokens=True),
        "tokens": tokens,
        "logprobs": [dict(zip(*row, strict=True)) for row in rows],
    }


def scores_when_rounded(job, answers, dtype):
    items = [
        {**answer, "dtype": dtype, "asked": [list(row)[: job["alternatives"]] for row in answer["logprobs"]]}
        for answer in answers
    ]
    return reference.main({**job, "items": items})


def main(job):
    torch.set_grad_enabled(False)
    tokenizer, model = reference.load(job)
    answers = [answer(tokenizer, model, question) for question in job["questions"]]
    return {
        "made_with": {"torch": torch.__version__, "transformers": transformers.__version__},
        "answers": answers,
        "scores": {dtype: scores_when_rounded(job, answers, dtype) for dtype in ("float16", "bfloat16")},
    }


if __name__ == "__main__":
    print(json.dumps(main(json.loads(sys.argv[1]))))
