"""Make the known answers. torch and transformers are installed on this machine, in no image and with no patch."""

import json

from support.devices import CHECKOUT
from support.site import this_site
from support.stacks import run, stack
from vllm_kiln.devices.schema import Smoke
from vllm_kiln.downloads.model_files import content_revision
from vllm_kiln.downloads.models import fetch_model
from vllm_kiln.proving import known_answers, questions
from vllm_kiln.proving.correctness import Score, rounding_noise

# The long prompts depend on the cache's block size. Every size below the first gives the same prompts as the first.
BLOCK_SIZES = (48, 64, 128, 256)


def greedy_questions():
    short = [question for group in questions.QUESTIONS.values() for question in group if not question.sampled]
    return short + [question for size in BLOCK_SIZES for question in questions.long_questions(size, 8192)]


def make():
    site = this_site()
    model = fetch_model(Smoke().model, site)
    job = {
        "model": str(model.folder),
        "chat_template": None,
        "trust_remote_code": False,
        "alternatives": questions.ALTERNATIVES,
        "questions": [vars(question) for question in greedy_questions()],
    }
    script = CHECKOUT / "tests/support/greedy_answers.py"
    printed = run([stack("cpu").python, "-P", script, json.dumps(job)], PYTHONPATH=CHECKOUT)
    result = json.loads(printed.splitlines()[-1])
    return {
        "model": model.name,
        "commit": model.revision,
        "contents": content_revision(model.folder, site.cache),
        "made_with": result["made_with"],
        "noise": {
            dtype: rounding_noise([Score.model_validate(score) for score in scores]).model_dump()
            for dtype, scores in result["scores"].items()
        },
        "answers": result["answers"],
    }


def as_text(document):
    """One line for each answer keeps a change readable."""
    head = json.dumps({**document, "answers": []}, indent=1).removesuffix("]\n}")
    lines = ",\n".join(f"  {json.dumps(answer)}" for answer in document["answers"])
    return f"{head}\n{lines}\n ]\n}}\n"


if __name__ == "__main__":
    known_answers.FILE.write_text(as_text(make()))
