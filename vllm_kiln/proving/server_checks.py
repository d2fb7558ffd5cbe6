"""The checks of one running server, and what they have found."""

import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial

from vllm_kiln._util.masking import remember_secret
from vllm_kiln._util.plugin import flag_value, serve_flags
from vllm_kiln._util.progress import Progress
from vllm_kiln.devices.team_checks import TeamCheck
from vllm_kiln.engine.containers import Container, Deadline
from vllm_kiln.evidence.records import Answer, Check, failed, passed, skipped
from vllm_kiln.proving import known_answers, patched_files, prompts, questions, service, verdicts
from vllm_kiln.proving.questions import CheckError, Reply
from vllm_kiln.proving.relay import relayed
from vllm_kiln.proving.server import Server, ServerLostError
from vllm_kiln.proving.setup import SmokeSetup
from vllm_kiln.proving.team_checks import name_of, run_team_check
from vllm_kiln.proving.team_programs import DEFAULT_SECONDS, TeamProgram, run_team_program

# A check that does not apply to this server returns None, and is left out of the evidence.
_Step = Callable[[], Check | None]
_NEEDING_TEXT = (*questions.QUESTIONS, "long-prompt", "structured-output")
_WRONG_PROMPT = (
    "The model does not get the prompt that the user sent. Check the chat template, the model's "
    "tokenizer_config.json, and any patch or version of transformers."
)


class ServerChecks:
    def __init__(self, setup: SmokeSetup, container: Container, progress: Progress) -> None:
        self.setup = setup
        self._deadline = Deadline(setup.options.timeout)
        self.checks: list[Check] = []
        self.replies: list[Reply] = []
        self.processes: list[verdicts.ProcessReport] = []
        self.remedies: list[str] = []
        self.loss: ServerLostError | None = None
        """Why nothing more could be asked, if the server died or the time ran out."""
        self.has_compared_tokenizer = False
        self._container = container
        self._progress = progress
        api_key = flag_value(setup.all_arguments, "--api-key") or ""
        self._server = Server(container, self._deadline, api_key, setup.injection.python)

    @property
    def config(self) -> verdicts.EngineConfig:
        return verdicts.engine_config(self.processes)

    @property
    def judged_dtype(self) -> str:
        """Cards multiply float32 in formats such as TF32, which have float16's precision."""
        if self.setup.placement.wiring.cards and self.config.dtype == "float32":
            return "float16"
        return self.config.dtype or ""

    @property
    def answer(self) -> Answer | None:
        texts = [reply.text or reply.reasoning for reply in self.replies if reply.question == questions.CHAT]
        return Answer(prompt=questions.CHAT.prompt, text=texts[0]) if texts else None

    @property
    def died_at_start(self) -> bool:
        return bool(self.loss and self.loss.died and self.checks[-1].name == "health")

    def run(self, only: Sequence[str] = ()) -> None:
        """Run every check, or `only` those, until the server is lost."""
        steps = self._steps()
        for name in dict.fromkeys(only or steps):
            self._progress.activity("starting the server" if name == "health" else f"checking {name}")
            try:
                check = steps[name]()
                if check:
                    self.checks.append(check)
            except CheckError as error:
                self.checks.append(failed(name, str(error), inconclusive=error.inconclusive))
                if isinstance(error, ServerLostError):
                    self.loss = error
                    self.remedies.append(error.remedy)
                    return

    def _steps(self) -> dict[str, _Step]:
        setup = self.setup
        steps: dict[str, _Step] = {
            "health": self._health,
            **{name: partial(self._questions, name) for name in questions.QUESTIONS},
            "platform": self._platform,
            "patches": lambda: verdicts.judge_patches(self.processes, setup.manifest.runtime_patches),
            "operators": self._operators,
            "long-prompt": self._long_prompts,
            known_answers.CHECK: self._known_answers,
            prompts.CHECK: self._prompts,
            "structured-output": lambda: service.check_structured_output(self._server),
            "tool-calls": self._tool_calls,
            "reasoning": self._reasoning,
            **{name_of(check): partial(self._team_check, check) for check in setup.team_checks},
            "metrics": self._metrics,
            patched_files.CHECK: self._patched_files,
            "healthcheck": self._healthcheck,
            "shutdown": self._shutdown,
        }
        if not setup.continues_text:
            reason = f"{setup.model.name} does not continue a text"
            steps |= {name: partial(skipped, name, reason) for name in _NEEDING_TEXT}
        for name in steps.keys() & set(setup.manifest.spec.smoke.skip):
            steps[name] = partial(skipped, name, "the device lists it in smoke.skip")
        return steps

    @cached_property
    def _flags(self) -> serve_flags.Command:
        return self._server.flags(self.setup.all_arguments)

    @property
    def chat_template(self) -> str | None:
        """The one that replaces the model's own. It is known once the server has started."""
        return self._flags.value("chat-template")

    def _ask(self, asked: Sequence[questions.Question]) -> list[Reply]:
        if self.setup.asks_for_token_ids:
            requests = [question.request(self._server.model_name) for question in asked]
            for request in requests:
                request["body"]["return_tokens_as_token_ids"] = True
            replies = list(map(questions.parse_reply, asked, self._server.send(requests)))
        else:
            replies = self._server.ask(asked)
        self.replies += replies
        return replies

    def _health(self) -> Check:
        started = time.monotonic()
        self._server.start()
        seconds = time.monotonic() - started
        _ = self._flags  # The file must be read while the container runs.
        return passed("health", f"ready after {seconds:.0f} s")

    def _questions(self, name: str) -> Check:
        return verdicts.judge_replies(name, self._ask(questions.QUESTIONS[name]))

    def _platform(self) -> Check:
        self.processes = self._server.processes()
        placement = self.setup.placement
        return verdicts.judge_platform(
            self.processes,
            placement.platform_class,
            on_card=bool(placement.wiring.cards),
            nodes=self.setup.nodes_to_open,
        )

    def _operators(self) -> Check | None:
        if not self.setup.operators:
            return None
        return verdicts.judge_operators(self.processes, self.setup.operators)

    def _long_prompts(self) -> Check:
        block_size = self.config.block_size
        context = self.config.max_model_len
        if not block_size or not context:
            return failed("long-prompt", "no process reported the block size and the context's length")
        asked = questions.long_questions(block_size, context)
        if not asked:
            reason = f"a context of {context} has no room beyond a block of {block_size}"
            return skipped("long-prompt", reason)
        replies = []
        for question in asked:  # One after the other, so that the second meets the prefix cache.
            replies += self._ask([question])
        return verdicts.judge_long_prompts(replies, block_size)

    def _known_answers(self) -> Check | None:
        if not self.setup.has_known_answers:
            return None
        check = known_answers.judge_known_answers(
            self.replies, self.judged_dtype, has_own_template=bool(self.chat_template)
        )
        if check.status == "failed" and not check.inconclusive:
            self.remedies.append(known_answers.REMEDY)
        return check

    def _prompts(self) -> Check:
        tokenizer = None
        if not self._flags.has("tokenizer"):
            tokenizer = prompts.read_tokenizer(self._model_file("tokenizer.json"))
        self.has_compared_tokenizer = tokenizer is not None
        known = None
        if self.setup.has_known_answers and not self.chat_template:
            known = known_answers.known_answers().answer_to(questions.CHAT.prompt, chat=True)
        check = prompts.check_prompts(self._server, tokenizer, chats=self.setup.continues_text, known=known)
        if check.status == "failed":
            self.remedies.append(_WRONG_PROMPT)
        return check

    def _model_file(self, name: str) -> bytes | None:
        path = self.setup.model.folder / name
        if self.setup.model.in_image:
            return self._server.read_file(str(path))
        return path.read_bytes() if path.is_file() else None

    def _tool_calls(self) -> Check | None:
        parser = self._flags.value("tool-call-parser")
        if not (parser and self.setup.continues_text):
            return None
        chooses_by_itself = self._flags.is_on("enable-auto-tool-choice")
        return service.check_tool_calls(self._server, parser, chooses_by_itself=chooses_by_itself)

    def _reasoning(self) -> Check | None:
        parser = self._flags.value("reasoning-parser")
        if not (parser and self.setup.continues_text):
            return None
        return service.check_reasoning(self._server, parser)

    def _team_check(self, check: TeamCheck | TeamProgram) -> Check:
        if isinstance(check, TeamProgram):
            return self._team_program(check)
        return run_team_check(check, self._server.model_name, self._server.send)

    def _team_program(self, program: TeamProgram) -> Check:
        """It has a deadline of its own, so that a long evaluation leaves time for the remaining checks."""
        setup = self.setup
        self._server.send([{"path": "/health", "body": None}])  # This raises if the server has died.
        key = self._flags.value("api-key") or self._container.variable("VLLM_API_KEY")
        remember_secret(key)
        variables = {
            "OPENAI_API_KEY": key or "none",  # OpenAI's clients refuse to start without one.
            "OPENAI_MODEL": self._server.model_name,
            "KILN_MODEL_FOLDER": "" if setup.model.in_image else str(setup.model.folder.absolute()),
        }
        if not str(self._server.model_name).isprintable():
            raise CheckError(f"the server's name for its model is not printable: {self._server.model_name!r}")
        seconds = setup.options.timeout if "timeout" in setup.options.model_fields_set else DEFAULT_SECONDS
        log = program.site.cache.new_log(setup.manifest.device, "run")
        with self._deadline.paused(), relayed(self._container, setup.injection.python) as relay:
            outcome = run_team_program(program, relay, variables, seconds, log)
        self.remedies.append(outcome.remedy)
        return outcome.check

    def _metrics(self) -> Check:
        return service.check_metrics(self._server, logs_statistics=not self._flags.is_on("disable-log-stats"))

    def _patched_files(self) -> Check:
        self.processes = self._server.processes()  # The requests have imported more since the last look.
        files = self.setup.patched_files
        check = patched_files.judge_patched_files(files, self.processes, self._container.read_file)
        if check.status == "failed":
            self.remedies.append(patched_files.REMEDY)
        return check

    def _healthcheck(self) -> Check:
        if self.setup.manifest.lent:
            return skipped("healthcheck", "the image's HEALTHCHECK is for a server with its own flags")
        output = self._server.run_healthcheck()
        if output is None:
            return skipped("healthcheck", "the image has no HEALTHCHECK")
        if output.exit_code != 0:
            return failed("healthcheck", f"the image's HEALTHCHECK failed: {output.last_words()}")
        return passed("healthcheck", "the image's HEALTHCHECK succeeds")

    def _shutdown(self) -> Check:
        code = self._container.exit_code()
        if code is not None:
            return failed("shutdown", f"the server exited with code {code} before it was asked to")
        started = time.monotonic()
        self._container.signal("SIGTERM")
        # How long an emulator takes says nothing about the image.
        allowed = self._deadline.remaining if self.setup.is_emulated else 0
        code = self._container.wait(Deadline(max(allowed, verdicts.STOP_SECONDS)))
        return verdicts.judge_stop(code, time.monotonic() - started)
