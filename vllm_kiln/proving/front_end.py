"""Start all of a server but its model: the flags, tokenizer, template and parsers. It needs no weights."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from vllm_kiln._util import paths
from vllm_kiln._util.cache import Log
from vllm_kiln._util.files import write_atomically
from vllm_kiln._util.plugin import flag_value
from vllm_kiln._util.tables import Record
from vllm_kiln.engine.client import Engine
from vllm_kiln.engine.containers import Deadline, created, run_to_end
from vllm_kiln.engine.launch import Launch
from vllm_kiln.errors import SmokeError
from vllm_kiln.proving import written_answers
from vllm_kiln.proving.questions import BadReplyError, CheckError, describe
from vllm_kiln.proving.server import Server, ServerLostError
from vllm_kiln.proving.setup import SmokeSetup

TOOL_CALL = "tool-call"
REASONING = "reasoning"
_MODULE = "vllm_kiln_front_end"
_REPORT = "/tmp/kiln-front-end.json"
_FIND_SITE_PACKAGES = (
    "import json, pathlib, vllm_kiln_plugin; "
    "print(json.dumps([str(pathlib.Path(vllm_kiln_plugin.__file__).parents[1])]))"
)
_DERENDER = "/v1/chat/completions/derender"
# Templates use these two names to switch reasoning on.
_THINKING = {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}}


class NoRouteError(CheckError):
    """This release's render server does not have the route."""


class Reading(Record):
    """What vLLM made of the model and the flags. in_image/front_end.py writes it."""

    transformers: str
    architectures: list[str]
    quantisations: list[str]
    unloaded_plugins: list[str]
    has_render_server: bool
    errors: dict[str, str] = {}
    """By the stage that failed: flags, model, architecture, quantisation or engine."""
    server_error: str = ""
    """What ended the render server."""
    model_architectures: list[str] = []
    declined: str = ""
    """What the portable kernels lack for this model and these flags."""
    model_class: str = ""
    quantisation: str = ""
    tool_parser: str = ""
    chooses_tools: bool = False
    reasoning_parser: str = ""
    has_other_tokenizer: bool = False
    has_other_template: bool = False

    @property
    def is_loaded(self) -> bool:
        """Whether vLLM took the flags and the model's configuration. The other stages need both."""
        return not self.errors.keys() & {"flags", "model"}


@dataclass(frozen=True)
class Started:
    server: Server
    reading: Reading | None
    """None if the container ended before vLLM could be asked."""
    loss: ServerLostError | None
    """Why `server` cannot be asked anything."""

    @property
    def why_no_server(self) -> str:
        """Where that is a property of the release, and no fault."""
        if self.reading and not self.reading.has_render_server:
            return "this vLLM release has no render server (`vllm launch render`)"
        return ""


@dataclass(frozen=True)
class FrontEnd:
    prompt_tokens: dict[str, list[int] | str] = field(default_factory=dict)
    """For each chat, its token ids or the server's refusal."""
    parsed: dict[str, dict[str, Any] | str] = field(default_factory=dict)
    """For each parser that the flags set, what it made of a written answer, or the server's refusal."""
    skipped: str = ""
    """Why this release has no render server."""
    failure: str = ""
    """Why it did not start with this model and these flags."""


def observe_front_end(
    engine: Engine, setup: SmokeSetup, chats: Mapping[str, dict[str, Any]], log: Log
) -> FrontEnd:
    """`chats` are the bodies of chat requests, with no `model`."""
    with started_front_end(engine, setup, log) as started:
        reading = started.reading
        if reading and not reading.is_loaded:
            return FrontEnd(failure="; ".join(reading.errors.values()))
        if started.why_no_server:
            return FrontEnd(skipped=started.why_no_server)
        if reading is None:
            return FrontEnd(failure=str(started.loss))
        if started.loss:
            return FrontEnd(failure=reading.server_error or str(started.loss))
        try:
            return FrontEnd(_prompts(started.server, chats), _parsed(started.server, reading))
        except ServerLostError as error:
            return FrontEnd(failure=str(error))


def _prompts(server: Server, chats: Mapping[str, dict[str, Any]]) -> dict[str, list[int] | str]:
    prompts: dict[str, list[int] | str] = {}
    for name, chat in chats.items():
        try:
            prompts[name] = render(server, chat)
        except (BadReplyError, NoRouteError) as error:
            prompts[name] = str(error)
    return prompts


def _parsed(server: Server, reading: Reading) -> dict[str, dict[str, Any] | str]:
    call = None
    if reading.tool_parser and reading.chooses_tools:
        call = written_answers.tool_call_text(server, reading.tool_parser)
    thought = written_answers.reasoning_text(reading.reasoning_parser)
    parsed: dict[str, dict[str, Any] | str] = {}
    for name, text in ((TOOL_CALL, call), (REASONING, thought)):
        try:
            if text:
                is_call = name == TOOL_CALL
                parsed[name] = (
                    parse_tool_call(server, text, reading) if is_call else parse_reasoning(server, text)
                )
        except NoRouteError:
            break
        except BadReplyError as error:
            parsed[name] = str(error)
    return parsed


@contextmanager
def started_front_end(engine: Engine, setup: SmokeSetup, log: Log) -> Iterator[Started]:
    with created(engine, _launch(engine, setup), keep=setup.options.keep) as container:
        api_key = flag_value(setup.all_arguments, "--api-key") or ""
        server = Server(container, Deadline(setup.options.timeout), api_key, setup.injection.python)
        try:
            loss = None
            try:
                server.start()
            except ServerLostError as error:
                loss = error
            report = container.read_file(_REPORT)
            yield Started(server, Reading.model_validate_json(report) if report else None, loss)
        finally:
            log.write(container.logs())
            if setup.options.keep:
                engine.site.progress.note(
                    f"Kept the container {container.name}; `{engine.command} rm -f` removes it."
                )


def _launch(engine: Engine, setup: SmokeSetup) -> Launch:
    """The server's own launch, so that the entrypoint adds the image's flags and runs its start scripts."""
    probe = Launch(setup.image_id, "probe", ["-c", _FIND_SITE_PACKAGES], "python")
    output = run_to_end(engine, setup.injection.added_to(probe), setup.options.timeout)
    if not output.printed_json():
        raise SmokeError(f"The image's Python does not start: {output.last_words()}", "Build it again.")
    (site_packages,) = output.printed_json()
    hook = engine.site.cache.folder("injections") / f"{_MODULE}.pth"
    write_atomically(hook, f"import {_MODULE}\n")
    files = {
        f"{site_packages}/{_MODULE}.py": paths.IN_IMAGE_SCRIPTS / "front_end.py",
        f"{site_packages}/{hook.name}": hook,
    }
    # A real server gets no template from the test, so a base model must not get one here.
    launch = replace(setup, traits_in_image={**setup.traits, "has_chat_template": True}).server_launch()
    environment = {**launch.environment, "KILN_FRONT_END": _REPORT}
    return replace(launch, purpose="front-end", copies={**launch.copies, **files}, environment=environment)


def tokenize(server: Server, text: str) -> list[int]:
    answer = _post(
        server, "/tokenize", {"model": server.model_name, "prompt": text, "add_special_tokens": False}
    )
    if not isinstance(answer, dict) or "tokens" not in answer:
        raise BadReplyError(f"/tokenize gave no tokens: {str(answer)[:300]}")
    return list(answer["tokens"])


def render(server: Server, chat: Mapping[str, Any]) -> list[int]:
    """The token ids that the model would be given."""
    answer = _post(server, "/v1/chat/completions/render", {**chat, "model": server.model_name})
    if not isinstance(answer, dict) or "token_ids" not in answer:
        raise NoRouteError("this release's render server gives no token ids")
    return list(answer["token_ids"])


def parse_tool_call(server: Server, text: str, reading: Reading) -> dict[str, Any]:
    chat = {
        "messages": [written_answers.WEATHER_QUESTION],
        "tools": [written_answers.WEATHER_TOOL],
        "tool_choice": "auto",
    }
    message = _derender(server, chat, text)
    thought = written_answers.reasoning_text(reading.reasoning_parser)
    if thought and message["reasoning"] and not message["tool_calls"]:
        # This model always reasons first, which a template leaves out of the calls that it writes.
        return _derender(server, chat, thought.removesuffix(written_answers.ANSWER) + text)
    return message


def parse_reasoning(server: Server, text: str) -> dict[str, Any]:
    return _derender(server, {"messages": [written_answers.WEATHER_QUESTION], **_THINKING}, text)


def _derender(server: Server, chat: Mapping[str, Any], text: str) -> dict[str, Any]:
    """The message that a client would get, had the model answered `chat` with `text`."""
    choice = {"index": 0, "token_ids": tokenize(server, text), "finish_reason": "stop"}
    request = {
        "model": server.model_name,
        "chat_request": {**chat, "model": server.model_name},
        "prompt_token_ids": render(server, chat),
        "generate_response": {"request_id": "written", "choices": [choice]},
    }
    answer = _post(server, _DERENDER, request)
    try:
        message = answer["choices"][0]["message"]
        calls = [call["function"] for call in message.get("tool_calls") or ()]
        return {
            "content": message.get("content") or "",
            "reasoning": message.get("reasoning") or message.get("reasoning_content") or "",
            "tool_calls": [[call["name"], _as_value(call["arguments"])] for call in calls],
        }
    except (LookupError, TypeError, AttributeError):
        raise BadReplyError(f"{_DERENDER} gave no OpenAI-style answer: {str(answer)[:300]}") from None


def _as_value(arguments: str) -> Any:
    """Releases differ in the spaces that they put into JSON."""
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def _post(server: Server, path: str, body: Mapping[str, Any]) -> Any:
    (response,) = server.send([{"path": path, "body": body}])
    if response["status"] == 404:
        raise NoRouteError(f"this release's render server has no {path}")
    if response["status"] != 200:
        raise BadReplyError(describe(response))
    return _as_value(response["body"])
