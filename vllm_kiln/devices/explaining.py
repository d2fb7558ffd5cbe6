"""Say which file set each of a device's values, and describe the keys to an editor."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema, to_jsonable_python

from vllm_kiln._util.masking import redact
from vllm_kiln._util.plugin import serve_flags
from vllm_kiln._util.tables import Adds, Merges, Table
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.reading import read_spec
from vllm_kiln.devices.schema import Spec

_Key = tuple[str, ...]


@dataclass(frozen=True)
class Setting:
    key: _Key
    value: Any
    file: str
    """`default`, `derived` from other keys, or the path of a device file or a lock."""
    is_entry: bool = False
    """It is one entry of a list that each file adds to."""


class _Value(NamedTuple):
    key: _Key
    value: Any
    is_entry: bool = False
    flag: tuple[str, ...] = ()
    """For one word of a list of flags: that flag with its values."""


def settings_of(device: Device) -> list[Setting]:
    """Every value that is not empty, with passwords masked."""
    written = {file: list(_values(read_spec(file)[0], only_set=True)) for file in device.files}
    defaults = list(_values(Spec()))

    def origin_of(found: _Value) -> str:
        for file, values in written.items():
            if any(_is_origin(value, found) for value in values):
                return str(file)
        if found in defaults:
            return "default"
        return _nearest_lock(device) if device.on_todays_parent else "derived"

    settings = []
    for found in _values(device.spec):
        origin = origin_of(found)
        if found.value or found.flag or origin != "default":
            value = _masked(to_jsonable_python(found.value, exclude_none=True))
            settings.append(Setting(found.key, value, origin, found.is_entry))
    return settings


def _is_origin(written: _Value, merged: _Value) -> bool:
    """Merging expands a variable, so its value tells nothing."""
    if written.key == merged.key and written.key[0] == "env":
        return True
    return written == merged


def _nearest_lock(device: Device) -> str:
    for folder in device.users_folders:
        for lock in folder.glob("*linux-*.lock"):
            return str(lock)
    return ""


def _values(table: Table, prefix: _Key = (), *, only_set: bool = False) -> Iterator[_Value]:
    for name, field in type(table).model_fields.items():
        if only_set and name not in table.model_fields_set:
            continue
        key = (*prefix, name)
        value = getattr(table, name)
        if isinstance(value, Table):
            yield from _values(value, key, only_set=only_set)
        elif isinstance(value, dict):
            for inner_name, inner_value in value.items():
                yield _Value((*key, inner_name), inner_value)
        elif any(isinstance(mark, Adds) for mark in field.metadata):
            for entry in value:
                yield _Value(key, _plain(entry), is_entry=True)
        elif any(isinstance(mark, Merges) for mark in field.metadata):
            for option in serve_flags.split(value).options:
                yield from (_Value(key, word, is_entry=True, flag=option.words) for word in option.words)
        elif isinstance(value, list):
            yield _Value(key, [_plain(entry) for entry in value])
        else:
            yield _Value(key, value)


def _plain(entry: Any) -> Any:
    return entry.model_dump(exclude_defaults=True) if isinstance(entry, Table) else entry


def _masked(value: Any) -> Any:
    return redact(value) if isinstance(value, str) and "://" in value else value


def descriptions_of(model: type[BaseModel]) -> dict[str, str]:
    """The docstring after each field."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(model))).body
    found = {}
    for pair in pairwise(ast.iter_child_nodes(definition)):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = " ".join(text.split())
    return found


class _Described(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        described = super().model_schema(schema)
        model = schema["cls"]
        for name, text in descriptions_of(model).items():
            described["properties"][name]["description"] = text
        for name, field in model.model_fields.items():
            if isinstance(field.default, Table) or not field.default:
                described["properties"][name].pop("default", None)
        return described

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> dict[str, Any]:
    schema = Spec.model_json_schema(schema_generator=_Described)
    return {"$schema": _Described.schema_dialect, **schema, "title": "A vllm-kiln device"}
