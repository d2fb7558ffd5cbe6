"""Have the image's own transformers score what its servers said. It can judge any tokens of any small model."""

import json
from collections.abc import Sequence
from itertools import islice

from vllm_kiln._util.cache import Log
from vllm_kiln._util.paths import in_image_script
from vllm_kiln._util.plugin import is_on
from vllm_kiln.engine.client import Engine
from vllm_kiln.engine.containers import Deadline, run_to_end
from vllm_kiln.engine.launch import Launch
from vllm_kiln.evidence.records import Check, failed
from vllm_kiln.proving.correctness import Score, judge_correctness
from vllm_kiln.proving.server_checks import ServerChecks
from vllm_kiln.proving.setup import OFFLINE

PLAIN_TORCH = {
    "VLLM_PLUGINS": "",
    "KILN_PATCHES": "off",
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


def compare_with_reference(engine: Engine, servers: Sequence[ServerChecks], log: Log) -> list[Check]:
    """A `correctness` check for each of one model's servers. They share one run, so the model is loaded once."""
    if not all(server.judged_dtype for server in servers):
        no_dtype = "no process reported its dtype, which the tolerance depends on"
        return [failed("correctness", no_dtype) for _ in servers]
    deadline = Deadline(servers[0].setup.options.timeout)
    output = run_to_end(engine, _launch(servers), deadline.remaining)
    printed = output.printed_json()
    if output.exit_code != 0 or not printed:
        log.write(f"--- the reference ---\n{output.stdout}{output.stderr}")
        problem = f"the reference could not score the answers: {output.last_words()}"
        if output.exit_code is None:
            problem = (
                f"the deadline of {deadline.seconds:g} s passed while the reference ran; raise --timeout"
            )
        return [failed("correctness", problem, inconclusive=True) for _ in servers]
    scores = map(Score.model_validate, printed)
    return [
        judge_correctness(server.replies, list(islice(scores, len(server.replies))), server.judged_dtype)
        for server in servers
    ]


def _launch(servers: Sequence[ServerChecks]) -> Launch:
    setup = servers[0].setup
    job = {
        "model": setup.model_path,
        "chat_template": servers[0].chat_template,
        "trust_remote_code": is_on(setup.all_arguments, "--trust-remote-code"),
        "items": [
            {
                "prompt": reply.question.prompt,
                "chat": reply.question.chat,
                "dtype": server.judged_dtype,
                "tokens": [step.token for step in reply.steps],
                "asked": [list(step.logprobs) for step in reply.steps],
            }
            for server in servers
            for reply in server.replies
        ],
    }
    environment = {**OFFLINE, **PLAIN_TORCH, "KILN_JOB": json.dumps(job)}
    arguments = ["-c", in_image_script("reference_scores")]
    return setup.with_model(Launch(setup.image_id, "reference", arguments, "python", environment))
