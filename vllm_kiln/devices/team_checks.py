"""A team's own checks. Each sends one request to the server and tests the answer."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, JsonValue, ValidationInfo, model_validator

from vllm_kiln._util.files import value_sha256
from vllm_kiln._util.tables import Table, matching
from vllm_kiln._util.user_files import read_toml
from vllm_kiln.devices.request_keys import describe_ignored, is_typo, keys_of_any_release
from vllm_kiln.devices.values import own_file

CHAT = "/v1/chat/completions"
# A request reaches the container in one variable, which Linux limits to 128 KiB.
_LARGEST_REQUEST = 100_000


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"is not a regular expression: {error}.") from None
    return text


def _schema(schema: dict[str, JsonValue]) -> dict[str, JsonValue]:
    from vllm_kiln.devices.answer_schemas import invalidity  # jsonschema is slow to import.

    problem = invalidity(schema)
    if problem:
        raise ValueError(problem)
    return schema


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _inside(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


class TeamCheck(Table):
    """A request of your own. Give at least one of `contains`, `matches`, `json_schema` and `tool`."""

    name: Annotated[str, matching(r"\w[^\x00-\x1f]{0,79}", "a name of up to 80 characters")]
    """The evidence calls the check `team:NAME`. It replaces an inherited check of that name."""
    prompt: str = ""
    """The user's message in a chat, or the prompt of a completion."""
    path: Annotated[str, matching(r"/[!-~]*", f"a path such as {CHAT}")] = CHAT
    """Where the request goes."""
    request: dict[str, JsonValue] = {}
    """More keys of the JSON body, such as `messages`, `tools` or `max_tokens`."""
    contains: Annotated[
        list[Annotated[str, matching(r"(?s).+", "some text")]],
        BeforeValidator(_as_list, str | list[str]),
    ] = []
    """A text, or a list of texts, that the answer must contain."""
    matches: Annotated[str, AfterValidator(_pattern)] = ""
    """A regular expression that must be found in the answer."""
    json_schema: Annotated[dict[str, JsonValue], AfterValidator(_schema)] = {}
    """The answer must be JSON that fits this schema."""
    tool: str = ""
    """The answer must call this tool, with arguments that fit it. The three keys above then apply to the arguments."""
    extra_keys: list[str] = []
    """Keys in `request` that vLLM does not declare, and that code of your own reads, such as a middleware."""

    @model_validator(mode="before")
    @classmethod
    def _marked_as_current(cls, keys: Any, info: ValidationInfo) -> Any:
        """Only a user's file is read with a context. An image's own record of a check is read without one."""
        if info.context and isinstance(keys, dict):
            return {"extra_keys": [], **keys}
        return keys

    @model_validator(mode="after")
    def _can_fail(self, info: ValidationInfo) -> "TeamCheck":
        if not (self.contains or self.matches or self.json_schema or self.tool):
            raise ValueError("say what the answer must contain: contains, matches, json_schema or tool.")
        if self.path == CHAT and bool(self.prompt) == ("messages" in self.request):
            raise ValueError("give exactly one of prompt and request.messages.")
        if len(json.dumps([self.prompt, self.request])) > _LARGEST_REQUEST:
            raise ValueError("a request may have up to 100 KB. Shorten it, or use a smaller picture.")
        if self.request.get("stream"):
            raise ValueError("a check reads the whole answer. Remove request.stream.")
        flaws = list(self.flaws()) if info.context else []
        if flaws:
            raise ValueError("\n  ".join(flaws))
        return self

    @property
    def is_from_older_image(self) -> bool:
        """An earlier vllm-kiln accepted it whatever its flaws, and the image that carries it cannot be edited."""
        return "extra_keys" not in self.model_fields_set

    @property
    def route(self) -> str:
        return self.path.partition("?")[0]

    @property
    def vllm_keys(self) -> list[str]:
        """The keys of `request` that vLLM itself is to read."""
        return [key for key in self.request if key not in self.extra_keys]

    def flaws(self) -> Iterator[str]:
        """Each reason why a pass would prove less than the check says."""
        if self.matches and re.search(self.matches, ""):
            yield (
                f"matches: {self.matches!r} is found even in an empty answer. "
                "Make it need at least one character: look for a stray |, * or ?."
            )
        for key in self.vllm_keys:
            if is_typo(key, self.route):
                yield describe_ignored(key, keys_of_any_release(self.route), "vLLM")
        yield from self._flaws_of_schemas()

    def _flaws_of_schemas(self) -> Iterator[str]:
        schemas = {place: schema for place, schema in self._schemas() if schema and isinstance(schema, dict)}
        if not schemas:
            return
        from vllm_kiln.devices import answer_schemas  # jsonschema is slow to import.

        for place, schema in schemas.items():
            invalidity = answer_schemas.invalidity(schema)
            problems = [invalidity] if invalidity else list(answer_schemas.unknown_keywords(schema))
            if place == "json_schema" and not problems and answer_schemas.accepts_everything(schema):
                problems = ['any JSON fits this schema. Add a limit, such as type = "object" or required.']
            yield from (f"{place}: {problem}" for problem in problems)

    def _schemas(self) -> Iterator[tuple[str, Any]]:
        yield "json_schema", self.json_schema
        for keys in (("response_format", "json_schema", "schema"), ("structured_outputs", "json")):
            yield ".".join(("request", *keys)), _inside(self.request, *keys)
        tools = self.request.get("tools")
        if not isinstance(tools, list):
            return
        for index, tool in enumerate(tools):
            yield f"request.tools[{index}].function.parameters", _inside(tool, "function", "parameters")

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def digest(self) -> str:
        return value_sha256(self.model_dump(mode="json", exclude_defaults=True))[:12]


def from_file(value: Any, info: ValidationInfo) -> Any:
    """A path stands for the `[[checks]]` of that file."""
    if not isinstance(value, str):
        return value
    document = read_toml(Path(own_file(value, info)))
    if document.pop("format", 1) != 1:
        raise ValueError(
            f"{value}: this vllm-kiln reads format 1. Write format = 1, with no quotes, or upgrade it."
        )
    if list(document) != ["checks"] or not document["checks"]:
        raise ValueError(f"{value} must contain one or more [[checks]] tables, and nothing else.")
    return document["checks"]


def with_distinct_names(checks: list[TeamCheck]) -> list[TeamCheck]:
    names = [check.name for check in checks]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"two checks are called {name!r}. Rename one.")
    return checks
