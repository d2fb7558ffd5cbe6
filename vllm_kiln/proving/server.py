"""Talk to a server from inside its container, which may have no network."""

import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from vllm_kiln._util.paths import in_image_script
from vllm_kiln._util.plugin import serve_flags
from vllm_kiln._util.tables import first_problem
from vllm_kiln.engine.containers import Container, Deadline, Output
from vllm_kiln.host.remedies import BY_EXIT_CODE
from vllm_kiln.proving.questions import BadReplyError, CheckError, Question, Reply, describe, parse_reply
from vllm_kiln.proving.verdicts import ProcessReport

# The script gives up this much sooner than the deadline, to have time to say what it last saw.
_REPORTING_SECONDS = 1.5
# Linux takes no variable above 128 KiB.
_LONGEST_VARIABLE = 100_000
RAISE_TIMEOUT = "If the log shows a server that was only slow, raise --timeout."


class ServerLostError(CheckError):
    """The server died or the time is up, so nothing more can be asked."""

    def __init__(
        self, detail: str, remedy: str = "", *, inconclusive: bool = False, died: bool = False
    ) -> None:
        super().__init__(detail, inconclusive=inconclusive)
        self.remedy = remedy
        self.died = died


class Server:
    def __init__(
        self, container: Container, deadline: Deadline, api_key: str, python: str = "python"
    ) -> None:
        self._container = container
        self._deadline = deadline
        self._api_key = api_key
        self._python = python
        self.model_name = ""

    def start(self) -> None:
        """Return once it is healthy."""
        reason = self._container.start()
        if reason:
            raise ServerLostError(f"the entrypoint cannot be run: {reason}")
        result = self._call("wait")
        if "models" not in result:
            raise self._lost_error(f"/health last gave {describe(result['health'])}")
        try:
            self.model_name = json.loads(result["models"]["body"])["data"][0]["id"]
        except (ValueError, LookupError, TypeError):
            raise ServerLostError(f"/v1/models names no model: {describe(result['models'])}") from None

    def ask(self, questions: Sequence[Question]) -> list[Reply]:
        responses = self.send([question.request(self.model_name) for question in questions])
        return [parse_reply(*pair) for pair in zip(questions, responses, strict=True)]

    def send(self, requests: Sequence[dict[str, Any]], *, in_turn: bool = False) -> list[dict[str, Any]]:
        """They are sent all at once, unless `in_turn`."""
        responses = list(self._call("send", requests=requests, at_once=1 if in_turn else len(requests)))
        for response in responses:
            if not response["status"]:
                raise self._lost_error(describe(response))
        return responses

    def field_of(self, path: str, request: dict[str, Any], key: str) -> Any:
        """One key of the JSON that a route answers."""
        (response,) = self.send([{"path": path, "body": {"model": self.model_name, **request}}])
        try:
            return json.loads(response["body"])[key]
        except (ValueError, LookupError, TypeError):
            raise BadReplyError(f"{path} gave {describe(response)}") from None

    def processes(self) -> list[ProcessReport]:
        try:
            return [ProcessReport.model_validate(report) for report in self._call("processes")]
        except ValidationError as error:
            raise BadReplyError(f"a process's report is malformed: {first_problem(error)}") from None

    def read_file(self, path: str) -> bytes | None:
        """A text file as the server sees it, through links and from its working folder."""
        found = self._call("read", path=path)
        return str(found[0]).encode() if found else None

    def flags(self, arguments: Sequence[str]) -> serve_flags.Command:
        """The server's `arguments` with those of their --config file, which only the container has."""
        command = serve_flags.split(arguments)
        path = command.value("config")
        content = self.read_file(path) if path else None
        if content is None:
            return command
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "config.yaml")
            copy.write_bytes(content)
            return replace(command, configured=tuple(serve_flags.read_config(str(copy))))

    def peak_memory(self) -> int:
        """The sum of each process's largest resident size, in bytes."""
        return sum(self._call("memory"))

    def run_healthcheck(self) -> Output | None:
        command = self._container.health_command()
        return self._container.execute(command, self._deadline) if command else None

    def _call(self, action: str, **job: Any) -> Any:
        seconds = self._deadline.remaining - _REPORTING_SECONDS
        job.update(action=action, api_key=self._api_key, seconds=seconds)
        command = [self._python, "-I", "-S", "-c", in_image_script("http_requests")]
        output = self._container.execute(command, self._deadline, _as_variables(json.dumps(job)))
        result = output.printed_json()
        if result is None:
            seen = "" if output == Output(None) else f"the probe ended with {output.last_words()}"
            raise self._lost_error(seen)
        return result

    def _lost_error(self, seen: str) -> ServerLostError:
        timed_out = self._deadline.remaining <= _REPORTING_SECONDS
        # A dying container ends its probes a moment before the engine records its exit.
        code = self._container.wait(Deadline(0 if timed_out else 3))
        if code is not None:
            starved = self._container.ran_out_of_memory()
            cause = ", killed for lack of memory" if starved else ""
            detail = f"the server exited with code {code}{cause}"
            remedy = BY_EXIT_CODE.get(137 if starved else code, "")
            # With EX_UNAVAILABLE, the portable kernels decline a model or a flag.
            is_no_fault = starved or code == os.EX_UNAVAILABLE
            return ServerLostError(detail, remedy, inconclusive=is_no_fault, died=True)
        late = f"the deadline of {self._deadline.seconds:g} s passed" if timed_out else ""
        detail = "; ".join(filter(None, (late, seen)))
        return ServerLostError(detail, RAISE_TIMEOUT if timed_out else "", inconclusive=timed_out)


def _as_variables(job: str) -> dict[str, str]:
    """Unlike a command's arguments, its variables are not in the engine's events."""
    first, *others = [
        job[start : start + _LONGEST_VARIABLE] for start in range(0, len(job), _LONGEST_VARIABLE)
    ]
    return {"KILN_JOB": first} | {f"KILN_JOB_{number}": part for number, part in enumerate(others, 1)}
