"""The smoke test: start the image as a user would, question it, stop it, and score what it said."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import docker

from vllm_kiln.downloads import model_files
from vllm_kiln.downloads.models import Model
from vllm_kiln.engine.containers import Container, Deadline, Launch, created, run_to_end
from vllm_kiln.evidence import Answer, Check, failed, passed, skipped
from vllm_kiln.host.card_locks import holding_cards
from vllm_kiln.progress import Progress, StepLog
from vllm_kiln.smoke import questions, verdicts
from vllm_kiln.smoke.correctness import Score, judge_correctness
from vllm_kiln.smoke.mounts import MODEL, model_mounts
from vllm_kiln.smoke.options import SmokeOptions
from vllm_kiln.smoke.patch_states import judge_patches
from vllm_kiln.smoke.placement import Placement
from vllm_kiln.smoke.replies import CheckError, Reply
from vllm_kiln.smoke.server import Server, ServerLostError, last_words, printed_json, script
from vllm_kiln.smoke.vendor_logs import collect_logs
from vllm_kiln.vllm_flags import flag_value, is_on

CHECKS = (
    "health",
    *questions.QUESTIONS,
    "platform",
    "patches",
    "long-prompt",
    "healthcheck",
    "shutdown",
    "correctness",
)
OPERATORS = "operators"  # Only for a device that names some.
OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
_NO_PLUGINS = {"VLLM_PLUGINS": "", "KILN_PATCHES": "off", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}


@dataclass(frozen=True)
class SmokePlan:
    image_id: str
    model: Model
    options: SmokeOptions
    image_arguments: tuple[str, ...]  # The entrypoint adds these by itself.
    smoke_arguments: tuple[str, ...]
    placement: Placement
    runtime_patches: tuple[str, ...] = ()
    logs: tuple[str, ...] = ()
    operators: tuple[str, ...] = ()

    @property
    def arguments(self) -> list[str]:
        chosen = [*self.smoke_arguments, *self.placement.arguments, *self.options.vllm_arguments]
        own_template = flag_value([*self.image_arguments, *chosen], "--chat-template")
        if not own_template and not model_files.has_chat_template(self.model.folder):
            chosen += ["--chat-template", questions.MINIMAL_CHAT_TEMPLATE]
        return [*chosen, "--return-tokens-as-token-ids"]

    def flag(self, name: str) -> str | None:
        return flag_value([*self.image_arguments, *self.arguments], name)


@dataclass
class Findings:
    checks: list[Check] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)
    processes: list[verdicts.ProcessReport] = field(default_factory=list)

    @property
    def config(self) -> verdicts.EngineConfig:
        return verdicts.engine_config(self.processes)

    @property
    def answer(self) -> Answer | None:
        texts = [reply.text or reply.reasoning for reply in self.replies if reply.question == questions.CHAT]
        return Answer(prompt=questions.CHAT.prompt, text=texts[0]) if texts else None


def run_smoke(client: docker.DockerClient, plan: SmokePlan, log: StepLog, progress: Progress) -> Findings:
    findings = Findings()
    with model_mounts(plan.model.folder) as mounts:
        with holding_cards(plan.placement.hardware, plan.placement.wiring.cards, progress):
            deadline = Deadline(plan.options.timeout)
            with created(client, _launch(plan, mounts), keep=plan.options.keep) as container:
                try:
                    server = Server(container, deadline, plan.flag("--api-key") or "", progress)
                    lost = _Interview(server, container, plan, findings).conduct()
                finally:
                    log.write(container.logs())
                    collect_logs(container, plan.logs, log)
                    if plan.options.keep:
                        progress.note(f"Kept the container {container.name}; `docker rm -f` removes it.")
        if findings.replies and not lost:
            progress.activity("Scoring the answers with plain transformers")
            findings.checks.append(_score(client, plan, findings, mounts, deadline, log))
    done = {check.name for check in findings.checks}
    reason = f"the {lost} check failed" if lost else "there was no answer to score"
    findings.checks += [skipped(name, reason) for name in CHECKS if name not in done]
    return findings


def _launch(plan: SmokePlan, mounts: Mapping[str, Path]) -> Launch:
    watched = {"KILN_WATCH_OPERATORS": ",".join(plan.operators)} if plan.operators else {}
    return Launch(
        plan.image_id,
        "smoke",
        [MODEL, *plan.arguments],
        environment=OFFLINE | watched | dict(plan.placement.environment),
        read_only_mounts=mounts,
        wiring=plan.placement.wiring,
    )


@dataclass
class _Interview:
    """The checks that need the server running."""

    server: Server
    container: Container
    plan: SmokePlan
    findings: Findings

    def conduct(self) -> str:
        """Return the name of the check during which the server was lost, if it was."""
        steps: dict[str, Callable[[], Check]] = {
            "health": self._health,
            **{name: partial(self._questions, name) for name in questions.QUESTIONS},
            "platform": self._platform,
            "patches": self._patches,
            **({OPERATORS: self._operators} if self.plan.operators else {}),
            "long-prompt": self._long_prompts,
            "healthcheck": self._healthcheck,
            "shutdown": self._shutdown,
        }
        for name, step in steps.items():
            try:
                self.findings.checks.append(step())
            except CheckError as error:
                self.findings.checks.append(failed(name, str(error), inconclusive=error.inconclusive))
                if isinstance(error, ServerLostError):
                    return name
        return ""

    def _ask(self, asked: Sequence[questions.Question]) -> list[Reply]:
        replies = self.server.ask(asked)
        self.findings.replies += replies
        return replies

    def _health(self) -> Check:
        started = time.monotonic()
        self.server.start()
        return passed("health", f"ready after {time.monotonic() - started:.0f} s")

    def _questions(self, name: str) -> Check:
        return verdicts.judge_replies(name, self._ask(questions.QUESTIONS[name]))

    def _platform(self) -> Check:
        self.findings.processes = self.server.processes()
        placement = self.plan.placement
        return verdicts.judge_platform(
            self.findings.processes, placement.platform_class, on_card=bool(placement.wiring.cards)
        )

    def _patches(self) -> Check:
        return judge_patches(self.findings.processes, self.plan.runtime_patches)

    def _operators(self) -> Check:
        return verdicts.judge_operators(self.findings.processes, self.plan.operators)

    def _long_prompts(self) -> Check:
        block_size, context = self.findings.config.block_size, self.findings.config.max_model_len
        if not block_size or not context:
            return failed("long-prompt", "no process reported the block size and the context's length")
        asked = questions.long_questions(block_size, context)
        if not asked:
            return skipped(
                "long-prompt", f"a context of {context} has no room beyond a block of {block_size}"
            )
        replies = [reply for question in asked for reply in self._ask([question])]
        return verdicts.judge_long_prompts(replies, block_size)

    def _healthcheck(self) -> Check:
        output = self.server.run_healthcheck()
        if output is None:
            return skipped("healthcheck", "the image has no HEALTHCHECK")
        if output.exit_code != 0:
            return failed("healthcheck", f"the image's HEALTHCHECK failed: {last_words(output)}")
        return passed("healthcheck", "the image's HEALTHCHECK succeeds")

    def _shutdown(self) -> Check:
        if (code := self.container.exit_code()) is not None:
            return failed("shutdown", f"the server exited with code {code} before it was asked to")
        started = time.monotonic()
        self.container.signal("SIGTERM")
        code = self.container.wait(Deadline(verdicts.STOP_SECONDS))
        return verdicts.judge_stop(code, time.monotonic() - started)


def reference_job(plan: SmokePlan, replies: Sequence[Reply], dtype: str) -> dict[str, object]:
    return {
        "model": MODEL,
        "dtype": dtype,
        "chat_template": plan.flag("--chat-template"),
        "trust_remote_code": is_on([*plan.image_arguments, *plan.arguments], "--trust-remote-code"),
        "items": [
            {
                "prompt": reply.question.prompt,
                "chat": reply.question.chat,
                "tokens": [step.token for step in reply.steps],
                "asked": [list(step.logprobs) for step in reply.steps],
            }
            for reply in replies
        ],
    }


def _score(
    client: docker.DockerClient,
    plan: SmokePlan,
    findings: Findings,
    mounts: Mapping[str, Path],
    deadline: Deadline,
    log: StepLog,
) -> Check:
    dtype = findings.config.dtype
    if not dtype:
        return failed("correctness", "no process reported its dtype, which the tolerance depends on")
    if plan.placement.wiring.cards and dtype == "float32":
        dtype = "float16"  # Cards multiply float32 in formats such as TF32, which have float16's precision.
    job = json.dumps(reference_job(plan, findings.replies, dtype))
    environment = {**OFFLINE, **_NO_PLUGINS, "HF_HUB_DISABLE_PROGRESS_BARS": "1", "KILN_JOB": job}
    launch = Launch(
        plan.image_id, "reference", ["-c", script("reference_scores")], "python", environment, mounts
    )
    output = run_to_end(client, launch, deadline)
    if output.exit_code is None:
        late = f"the deadline of {deadline.seconds:g} s passed while the reference ran"
        return failed("correctness", late, inconclusive=True)
    scores = printed_json(output)
    if output.exit_code or not scores:
        log.write(f"--- the reference ---\n{output.stdout}{output.stderr}")
        unscored = f"the reference could not score the answers: {last_words(output)}"
        return failed("correctness", unscored, inconclusive=True)
    return judge_correctness(findings.replies, [Score.model_validate(score) for score in scores], dtype)
