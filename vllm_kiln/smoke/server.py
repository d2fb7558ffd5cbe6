"""Talk to a server from inside its container, which may have no network."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from vllm_kiln.engine.containers import Container, Deadline, Output
from vllm_kiln.evidence import first_problem
from vllm_kiln.paths import IN_IMAGE_SCRIPTS
from vllm_kiln.progress import Progress
from vllm_kiln.redaction import redact
from vllm_kiln.smoke.questions import Question
from vllm_kiln.smoke.replies import BadReplyError, CheckError, Reply, describe, parse_reply
from vllm_kiln.smoke.verdicts import ProcessReport

# The script gives up this much sooner than the deadline, to have time to say what it last saw.
_REPORTING_SECONDS = 1.5


class ServerLostError(CheckError):
    """The server died or the time is up, so nothing more can be asked."""


def script(name: str) -> str:
    return (IN_IMAGE_SCRIPTS / f"{name}.py").read_text(encoding="utf-8")


def printed_json(output: Output) -> Any:
    """The last JSON value that starts a line, or None. Libraries print their own lines around it."""
    for start in reversed(list(re.finditer(r"^[{\[]", output.stdout, re.MULTILINE))):
        with suppress(ValueError):
            return json.JSONDecoder().raw_decode(output.stdout, start.start())[0]
    return None


def last_words(output: Output) -> str:
    lines = (output.stderr.strip() or output.stdout.strip() or "no output").splitlines()
    return f"exit code {output.exit_code}, {lines[-1][:300]}"


class Server:
    def __init__(self, container: Container, deadline: Deadline, api_key: str, progress: Progress) -> None:
        self._container = container
        self._deadline = deadline
        self._api_key = api_key
        self._progress = progress
        self.model_name = ""

    def start(self) -> None:
        """Return once it is healthy."""
        if reason := self._container.start():
            raise ServerLostError(f"the entrypoint cannot be run: {reason}")
        result = self._call("wait")
        if "models" not in result:
            raise self._lost(f"/health last gave {describe(result['health'])}")
        try:
            self.model_name = json.loads(result["models"]["body"])["data"][0]["id"]
        except (ValueError, LookupError, TypeError):
            raise ServerLostError(f"/v1/models names no model: {describe(result['models'])}") from None

    def ask(self, questions: Sequence[Question]) -> list[Reply]:
        responses = self._call("send", requests=[question.request(self.model_name) for question in questions])
        for response in responses:
            if not response["status"]:
                raise self._lost(describe(response))
        return [parse_reply(*pair) for pair in zip(questions, responses, strict=True)]

    def processes(self) -> list[ProcessReport]:
        try:
            return [ProcessReport.model_validate(report) for report in self._call("processes")]
        except ValidationError as error:
            raise BadReplyError(f"a process's report is malformed: {first_problem(error)}") from None

    def run_healthcheck(self) -> Output | None:
        command = self._container.health_command()
        return self._container.execute(command, self._deadline) if command else None

    def _call(self, action: str, **job: Any) -> Any:
        seconds = self._deadline.remaining - _REPORTING_SECONDS
        job.update(action=action, api_key=self._api_key, seconds=seconds)
        output = self._container.execute(
            ["python", "-I", "-S", "-c", script("http_requests")],
            self._deadline,
            {"KILN_JOB": json.dumps(job)},
            self._show_log,
        )
        result = printed_json(output)
        if result is None:
            raise self._lost("" if output == Output(None) else f"the probe ended with {last_words(output)}")
        return result

    def _show_log(self) -> None:
        if line := self._container.logs(lines=1).strip():
            self._progress.activity(redact(line))

    def _lost(self, seen: str) -> ServerLostError:
        timed_out = self._deadline.remaining <= _REPORTING_SECONDS
        # A dying container ends its probes a moment before the engine records its exit.
        code = self._container.wait(Deadline(0 if timed_out else 3))
        if code is not None:
            starved = self._container.ran_out_of_memory()
            cause = ", killed for lack of memory" if starved else ""
            return ServerLostError(f"the server exited with code {code}{cause}", inconclusive=starved)
        late = f"the deadline of {self._deadline.seconds:g} s passed" if timed_out else ""
        return ServerLostError("; ".join(filter(None, (late, seen))), inconclusive=timed_out)
