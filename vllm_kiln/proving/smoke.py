"""The smoke test: start the image as a user would, question it, stop it, and score what it said."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

from vllm_kiln._util.cache import Log
from vllm_kiln._util.masking import redact
from vllm_kiln._util.plugin import flag_value
from vllm_kiln.devices.team_checks import TeamCheck
from vllm_kiln.downloads.models import Model
from vllm_kiln.engine.client import Engine
from vllm_kiln.engine.containers import Container, Deadline, created, run_to_end
from vllm_kiln.evidence.records import Answer, Check, failed, failures, passed, skipped
from vllm_kiln.host.wiring import holding_cards
from vllm_kiln.proving import questions, verdicts
from vllm_kiln.proving.correctness import Score, judge_correctness
from vllm_kiln.proving.questions import CheckError, Reply
from vllm_kiln.proving.server import RAISE_TIMEOUT, Server, ServerLostError
from vllm_kiln.proving.setup import SmokeSetup
from vllm_kiln.proving.team_checks import judge_team_check, name_of, request_of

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
_WRONG_NUMBERS = (
    "The server computes something else than the model does. Suspect a kernel, a patch, or a flag that "
    "changes the numbers (quantisation, the KV cache's dtype); `-- --dtype float32` rules out rounding."
)
_HIDDEN_BY_ROUNDING = (
    "The server computes something else than the model does, by less than bfloat16's rounding. Suspect a kernel or "
    "a patch. `-- --dtype float32` repeats that part of the test."
)


class SmokeTest:
    """The checks of one container, and what they have found."""

    def __init__(self, engine: Engine, setup: SmokeSetup, container: Container) -> None:
        self._engine, self._plan, self._container = engine, setup, container
        self._deadline = Deadline(setup.options.timeout)
        api_key = flag_value(setup.all_arguments, "--api-key") or ""
        self._server = Server(container, self._deadline, api_key, setup.loan.python)
        self.checks: list[Check] = []
        self.replies: list[Reply] = []
        self.processes: list[verdicts.ProcessReport] = []
        self.remedies: list[str] = []
        self.death_at_start: ServerLostError | None = None

    @property
    def config(self) -> verdicts.EngineConfig:
        return verdicts.engine_config(self.processes)

    @property
    def answer(self) -> Answer | None:
        texts = [reply.text or reply.reasoning for reply in self.replies if reply.question == questions.CHAT]
        return Answer(prompt=questions.CHAT.prompt, text=texts[0]) if texts else None

    def check_server(self, only: Sequence[str] = ()) -> str:
        """Run the checks that need it, or `only` those. If the server is lost, return the running check's name."""
        setup, progress = self._plan, self._engine.site.progress
        steps: dict[str, Callable[[], Check]] = {
            "health": self._health,
            **{name: partial(self._questions, name) for name in questions.QUESTIONS},
            "platform": self._platform,
            "patches": lambda: verdicts.judge_patches(self.processes, setup.manifest.runtime_patches),
            "operators": lambda: verdicts.judge_operators(self.processes, setup.operators),
            "long-prompt": self._long_prompts,
            **{name_of(check): partial(self._team_check, check) for check in setup.team_checks},
            "healthcheck": self._healthcheck,
            "shutdown": self._shutdown,
        }
        if not setup.operators:
            del steps["operators"]
        if not setup.continues_text:
            reason = f"{setup.model.name} does not continue a text"
            steps |= {name: partial(skipped, name, reason) for name in (*questions.QUESTIONS, "long-prompt")}
        for name in only or steps:
            progress.activity("starting the server" if name == "health" else f"checking {name}")
            try:
                self.checks.append(steps[name]())
            except CheckError as error:
                self.checks.append(failed(name, str(error), inconclusive=error.inconclusive))
                if isinstance(error, ServerLostError):
                    self.remedies.append(error.remedy)
                    self.death_at_start = error if error.died and name == "health" else None
                    return name
        return ""

    def check_correctness(self, log: Log) -> Check:
        if not (dtype := self.config.dtype):
            return failed("correctness", "no process reported its dtype, which the tolerance depends on")
        if self._plan.placement.wiring.cards and dtype == "float32":
            # Cards multiply float32 in formats such as TF32, which have float16's precision.
            dtype = "float16"
        launch = self._plan.reference_launch(self.replies, dtype)
        output = run_to_end(self._engine, launch, self._deadline.remaining)
        if output.exit_code is None:
            self.remedies.append(RAISE_TIMEOUT)
            late = f"the deadline of {self._deadline.seconds:g} s passed while the reference ran"
            return failed("correctness", late, inconclusive=True)
        scores = output.printed_json()
        if output.exit_code or not scores:
            log.write(f"--- the reference ---\n{output.stdout}{output.stderr}")
            unscored = f"the reference could not score the answers: {output.last_words()}"
            return failed("correctness", unscored, inconclusive=True)
        check = judge_correctness(self.replies, [Score.model_validate(score) for score in scores], dtype)
        self.remedies += [_WRONG_NUMBERS] if check.status == "failed" else []
        return check

    def _ask(self, asked: Sequence[questions.Question]) -> list[Reply]:
        replies = self._server.ask(asked)
        self.replies += replies
        return replies

    def _health(self) -> Check:
        started = time.monotonic()
        self._server.start()
        return passed("health", f"ready after {time.monotonic() - started:.0f} s")

    def _questions(self, name: str) -> Check:
        return verdicts.judge_replies(name, self._ask(questions.QUESTIONS[name]))

    def _platform(self) -> Check:
        self.processes = self._server.processes()
        placement, nodes = self._plan.placement, self._plan.nodes_to_open
        on_card = bool(placement.wiring.cards)
        return verdicts.judge_platform(self.processes, placement.platform_class, on_card=on_card, nodes=nodes)

    def _long_prompts(self) -> Check:
        block_size, context = self.config.block_size, self.config.max_model_len
        if not block_size or not context:
            return failed("long-prompt", "no process reported the block size and the context's length")
        if not (asked := questions.long_questions(block_size, context)):
            reason = f"a context of {context} has no room beyond a block of {block_size}"
            return skipped("long-prompt", reason)
        replies = [reply for question in asked for reply in self._ask([question])]
        return verdicts.judge_long_prompts(replies, block_size)

    def _team_check(self, check: TeamCheck) -> Check:
        (response,) = self._server.send([request_of(check, self._server.model_name)])
        return judge_team_check(check, response)

    def _healthcheck(self) -> Check:
        if self._plan.manifest.lent:
            return skipped(
                "healthcheck", "the image's HEALTHCHECK is for its own entrypoint, which did not run"
            )
        output = self._server.run_healthcheck()
        if output is None:
            return skipped("healthcheck", "the image has no HEALTHCHECK")
        if output.exit_code != 0:
            return failed("healthcheck", f"the image's HEALTHCHECK failed: {output.last_words()}")
        return passed("healthcheck", "the image's HEALTHCHECK succeeds")

    def _shutdown(self) -> Check:
        if (code := self._container.exit_code()) is not None:
            return failed("shutdown", f"the server exited with code {code} before it was asked to")
        started = time.monotonic()
        self._container.signal("SIGTERM")
        # How long an emulator takes says nothing about the image.
        allowed = self._deadline.remaining if self._plan.is_emulated else 0
        code = self._container.wait(Deadline(max(allowed, verdicts.STOP_SECONDS)))
        return verdicts.judge_stop(code, time.monotonic() - started)


def run_smoke(engine: Engine, setup: SmokeSetup, log: Log) -> SmokeTest:
    progress = engine.site.progress
    with (
        holding_cards(setup.placement.hardware, setup.placement.wiring.cards, progress),
        created(engine, setup.server_launch(), keep=setup.options.keep) as container,
    ):
        try:
            test = SmokeTest(engine, setup, container)
            lost = test.check_server()
        finally:
            log.write(container.logs())
            _collect_logs(container, setup.manifest.spec.smoke.logs, log)
            if setup.options.keep:
                progress.note(f"Kept the container {container.name}; `{engine.command} rm -f` removes it.")
    if setup.control:
        test.checks += _checks_with_control(engine, setup, setup.control, test, log)
    elif test.replies and not lost:
        progress.activity("scoring the answers with plain transformers")
        test.checks.append(test.check_correctness(log))
    may_try = setup.may_try_float32 and not setup.control
    if test.config.dtype == "bfloat16" and may_try and not failures(test.checks):
        progress.activity("serving again in float32")
        test.checks.append(_check_in_float32(engine, setup, log))
        test.remedies += [_HIDDEN_BY_ROUNDING] if failures(test.checks) else []
    done = {check.name for check in test.checks}
    reason = f"the {lost} check failed" if lost else "there was no answer to score"
    test.checks += [
        skipped(name, reason) for name in (*CHECKS, *map(name_of, setup.team_checks)) if name not in done
    ]
    return test


def _checks_with_control(
    engine: Engine, setup: SmokeSetup, control: Model, test: SmokeTest, log: Log
) -> list[Check]:
    """The image must still show that it computes rightly, so it serves a model that can be compared."""
    uncompared = (
        f"the answers of {setup.model.name} were not compared with transformers: {setup.why_uncompared}"
    )
    checks = [skipped("model-correctness", uncompared)]
    if failures(test.checks):
        return [*checks, skipped("correctness", f"the {failures(test.checks)[0].name} check failed")]
    log.write(f"--- the server with {control.name} ---\n")
    other, subject = (
        run_smoke(engine, setup.for_model(control), log),
        f"with {control.name}, and not {setup.model.name}",
    )
    if (problems := failures(other.checks)) and (problems[0].name == "health" or problems[0].inconclusive):
        why = f"the image could not be tested with {control.name} either: {problems[0].detail}"
        return [*checks, skipped("correctness", why)]
    test.remedies += other.remedies
    if problems:
        return [*checks, failed("correctness", f"{subject}: {problems[0].name}: {problems[0].detail}")]
    scored = (check for check in other.checks if check.name in ("correctness", "float32"))
    return [*checks, *(check.model_copy(update={"detail": f"{subject}: {check.detail}"}) for check in scored)]


def _check_in_float32(engine: Engine, setup: SmokeSetup, log: Log) -> Check:
    """bfloat16's rounding is as large as a 2% error in attention. Most of the code is the same in both types."""
    arguments = (*setup.options.vllm_arguments, "--dtype", "float32")
    setup = replace(setup, options=setup.options.model_copy(update={"vllm_arguments": arguments}))
    with created(engine, setup.server_launch()) as container:
        try:
            test = SmokeTest(engine, setup, container)
            lost = test.check_server(only=("health", "platform", "top-k-top-p", "concurrency", "long-prompt"))
        finally:
            log.write(f"--- the server in float32 ---\n{container.logs()}")
    check = next(iter(failures(test.checks)), None) or test.check_correctness(log)
    # The image need not serve in float32 at all. Only what it answers there can count against it.
    if lost or check.inconclusive:
        return skipped("float32", f"the server could not be tested in float32: {check.detail}")
    return check.model_copy(update={"name": "float32"})


def _collect_logs(container: Container, paths: Sequence[str], log: Log) -> None:
    """Copy files and folders into a folder named after the log. A path that is absent is no fault."""
    for path in paths:
        for name, content in container.read_tree(path):
            parts = [part for part in PurePosixPath(name).parts if part.strip("/") not in ("", "..")]
            copy = Path(log.path.with_suffix(""), *parts)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(redact(content.decode(errors="replace")), encoding="utf-8")
