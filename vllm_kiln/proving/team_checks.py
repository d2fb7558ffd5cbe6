"""Send a team's own check, and judge the answer."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from vllm_kiln.devices.request_keys import describe_ignored
from vllm_kiln.devices.team_checks import CHAT, TeamCheck
from vllm_kiln.errors import UsageError
from vllm_kiln.evidence.records import Check, failed, passed
from vllm_kiln.proving.ignored_keys import DESCRIPTION_REQUEST, ignored_keys
from vllm_kiln.proving.questions import describe
from vllm_kiln.proving.team_programs import TeamProgram

_COMPLETIONS = "/v1/completions"

Send = Callable[[Sequence[dict[str, Any]]], list[dict[str, Any]]]


def name_of(check: TeamCheck | TeamProgram) -> str:
    return check.name if isinstance(check, TeamProgram) else f"team:{check.name}"


def request_of(check: TeamCheck, model: str) -> dict[str, Any]:
    body: dict[str, Any] = {"model": model} if check.prompt or check.request else {}
    if check.path in (CHAT, _COMPLETIONS):
        body["temperature"] = 0
        if "max_completion_tokens" not in check.request:
            body["max_tokens"] = 128
    if check.prompt and check.path == CHAT:
        body["messages"] = [{"role": "user", "content": check.prompt}]
    elif check.prompt:
        body["prompt"] = check.prompt
    return {"path": check.path, "body": body | check.request}


def run_team_check(check: TeamCheck, model: str, send: Send) -> Check:
    """A request key that this server ignores is the user's mistake, and says nothing about the image."""
    requests = [request_of(check, model)]
    if check.request:
        requests.append(DESCRIPTION_REQUEST)
    responses = send(requests)
    verdict = judge_team_check(check, responses[0])
    flaws = list(check.flaws())
    if check.request:
        ignored = ignored_keys(check.route, check.request, responses[1]["body"])
        if ignored is None:
            detail = f"{verdict.detail}; the server does not say which keys {check.route} reads"
            verdict = verdict.model_copy(update={"detail": detail})
        for key in ignored or ():
            # Every request names the model, whether or not its route needs one.
            if key.place != "model" and key.place.rpartition(".")[2] not in check.extra_keys:
                flaws.append(describe_ignored(key.place, key.known, "This server"))
    if flaws and not check.is_from_older_image:
        raise UsageError(
            f"The check {check.name!r} would prove less than it says:\n  " + "\n  ".join(flaws),
            "Correct the check. If the image carries it, build the image again.",
        )
    if flaws and verdict.status == "passed":
        return verdict.model_copy(update={"status": "skipped", "detail": f"it proves nothing: {flaws[0]}"})
    return verdict


def judge_team_check(check: TeamCheck, response: dict[str, Any]) -> Check:
    return _judge_response(check, response).model_copy(update={"digest": check.digest})


def _judge_response(check: TeamCheck, response: dict[str, Any]) -> Check:
    name = name_of(check)
    status = response["status"]
    if status != 200:
        # As for our own questions, a refusal follows from the request or the flags, and is no wrong answer.
        return failed(name, describe(response), inconclusive=400 <= status < 500)
    text = _answer(check, response["body"])
    if text is None and check.tool:
        said = _answer(check.model_copy(update={"tool": ""}), response["body"])
        shown = repr(said[:300]) if said else describe(response)
        return failed(name, f"the answer does not call {check.tool}: {shown}")
    if text is None:
        return failed(name, f"the answer is not an OpenAI-style answer: {describe(response)}")
    shown = repr(text[:300])
    problems = list(_problems(check, text))
    if problems:
        return failed(name, f"{shown} {'; '.join(problems)}")
    return passed(name, f"{check.tool} was called with {shown}" if check.tool else shown)


def _answer(check: TeamCheck, body: str) -> str | None:
    """The text, or the arguments of the tool. Of any other route, it is the whole body."""
    try:
        if check.tool:
            calls = (call["function"] for call in json.loads(body)["choices"][0]["message"]["tool_calls"])
            return next((str(call["arguments"]) for call in calls if call["name"] == check.tool), None)
        if check.path == CHAT:
            return str(json.loads(body)["choices"][0]["message"]["content"] or "")
        return str(json.loads(body)["choices"][0]["text"]) if check.path == _COMPLETIONS else body
    except (ValueError, LookupError, TypeError):
        return None


def _problems(check: TeamCheck, text: str) -> Iterator[str]:
    yield from (f"does not contain {wanted!r}" for wanted in check.contains if wanted not in text)
    if not re.search(check.matches, text):
        yield f"does not match {check.matches!r}"
    if check.json_schema:
        yield from _misfits(text, check.json_schema)
    if check.tool:
        yield from _misfits(text, _parameters_of_tool(check))


def _parameters_of_tool(check: TeamCheck) -> dict[str, Any]:
    offered: Any = check.request.get("tools") or []
    for tool in offered:
        function = tool.get("function", {})
        if function.get("name") == check.tool:
            return cast(dict[str, Any], function.get("parameters", {}))
    return {}


def _misfits(text: str, schema: dict[str, Any]) -> Iterator[str]:
    from jsonschema import exceptions, validators  # They are slow to import.
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    try:
        # With an empty registry, a $ref fetches nothing.
        validator = validators.validator_for(schema)(schema, registry=Registry())
        error = exceptions.best_match(validator.iter_errors(json.loads(text)))
        if error:
            yield f"does not fit the schema at {error.json_path}: {error.message[:200]}"
    except ValueError:
        yield "is not JSON"
    except (Unresolvable, exceptions.UnknownType) as error:
        yield f"cannot be checked against its schema: {str(error)[:200]}"
