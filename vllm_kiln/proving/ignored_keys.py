"""Which keys of a request a server would ignore, by its own OpenAPI description."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from vllm_kiln.devices.request_keys import keys_of_any_release

DESCRIPTION_REQUEST = {"path": "/openapi.json", "body": {}}
# A chat template may read any key of a message.
_FREE_FORM = "messages"

Schema = dict[str, Any]


@dataclass(frozen=True)
class IgnoredKey:
    place: str
    """As in `tools[0].function.name`."""
    known: frozenset[str]
    """The keys that the server reads in that place."""


def ignored_keys(route: str, body: dict[str, Any], description: str) -> list[IgnoredKey] | None:
    """None if neither the server's description nor the record of vLLM's releases has the route."""
    body = {key: None if key == _FREE_FORM else value for key, value in body.items()}
    # `--disable-fastapi-docs` removes the description, and a route may declare no body.
    with suppress(ValueError, LookupError, TypeError):
        document = json.loads(description)
        schema = document["paths"][route]["post"]["requestBody"]["content"]["application/json"]["schema"]
        return list(_undeclared(body, [schema], document["components"]["schemas"], ""))
    known = frozenset(keys_of_any_release(route))
    if not known:
        return None
    return [IgnoredKey(key, known) for key in body if key not in known]


def _undeclared(
    value: Any, schemas: list[Schema], named: dict[str, Schema], place: str
) -> Iterator[IgnoredKey]:
    """A key counts as read if any of the forms that the value may take declares it."""
    forms = [form for schema in schemas for form in _forms(schema, named)]
    if any("type" not in form for form in forms):
        return
    if isinstance(value, list):
        items = [form.get("items", {}) for form in forms if form["type"] == "array"]
        for index, item in enumerate(value):
            yield from _undeclared(item, items, named, f"{place}[{index}]")
    elif isinstance(value, dict):
        tables = [form.get("properties", {}) for form in forms if form["type"] == "object"]
        if not tables or not all(tables):
            return  # A table with no declared keys, such as `chat_template_kwargs`, takes any.
        known = frozenset(key for table in tables for key in table)
        for key, inner in value.items():
            inner_place = f"{place}.{key}" if place else key
            if key in known:
                declared = [table[key] for table in tables if key in table]
                yield from _undeclared(inner, declared, named, inner_place)
            else:
                yield IgnoredKey(inner_place, known)


def _forms(schema: Schema, named: dict[str, Schema]) -> Iterator[Schema]:
    """Follow references, and split a union into its members."""
    members = [*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())]
    if "$ref" in schema:
        members.append(named[schema["$ref"].rpartition("/")[2]])
    if not members:
        yield schema
    for member in members:
        yield from _forms(member, named)
