"""Read one device file, and word every problem in it."""

from __future__ import annotations

import typing
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from vllm_kiln.devices.schema import Spec
from vllm_kiln.errors import first_problems, suggestion
from vllm_kiln.toml_files import UnquotedNumber, read_toml

_EXPECTED = {
    "list_type": 'must be a list, such as ["a", "b"].',
    "dict_type": "must be a table.",
    "model_type": "must be a table.",
    "bool_type": "must be true or false, without quotes.",
    "date_type": "must be a date such as 2026-11-01, without quotes.",
    "missing": "is required.",
}


def read_spec(path: Path) -> tuple[Spec, list[str]]:
    """Return the file's spec and its problems. With problems, the spec holds only `extends`."""
    document = read_toml(path)
    try:
        return Spec.model_validate(document, context={"folder": path.parent}), []
    except ValidationError as error:
        parent = document.get("extends")
        partial = Spec.model_construct(extends=parent if isinstance(parent, str) else "")
        return partial, first_problems(path, error.errors(), lambda p: f"{_key(p['loc'])}: {_wording(p)}")


def _key(location: tuple[int | str, ...]) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in location if part != "[key]")
    return "".join(parts).lstrip(".")


def _wording(problem: ErrorDetails) -> str:
    kind, value, location = problem["type"], problem["input"], problem["loc"]
    if kind == "extra_forbidden":
        return f"unknown key.{_nearest_key(location)}"
    if location == ("format",):
        return "this vllm-kiln reads format 1. Upgrade it, or remove the line."
    if kind == "string_type" and not isinstance(value, list | dict):
        typed = value.text if isinstance(value, UnquotedNumber) else str(value).lower()
        return f'must be text. Quote it: "{typed}"'
    if kind == "value_error":
        return str(problem["ctx"]["error"])
    return _EXPECTED.get(kind) or problem["msg"].replace("Input should", "must") + "."


def _nearest_key(location: tuple[int | str, ...]) -> str:
    *table, typed = (part for part in location if isinstance(part, str))
    keys = _all_keys(Spec, ())
    if nearest := suggestion(typed, (key[-1] for key in keys if list(key[:-1]) == table)):
        return nearest
    homes = [
        f"under [{'.'.join(key[:-1])}]" if key[:-1] else "above the first table"
        for key in keys
        if key[-1] == typed
    ]
    return f" It belongs {' or '.join(homes)}." if homes else " docs/device-file.md lists the keys."


def _all_keys(model: type[BaseModel], prefix: tuple[str, ...]) -> list[tuple[str, ...]]:
    keys = []
    for name, field in model.model_fields.items():
        keys.append((*prefix, name))
        for table in _tables_in(field.annotation):
            keys += _all_keys(table, (*prefix, name))
    return keys


def _tables_in(annotation: Any) -> list[type[BaseModel]]:
    if (
        typing.get_origin(annotation) is None
        and isinstance(annotation, type)
        and issubclass(annotation, BaseModel)
    ):
        return [annotation]
    return [table for argument in typing.get_args(annotation) for table in _tables_in(argument)]
