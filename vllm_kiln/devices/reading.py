"""Read device files, merge each with its parent, and describe every problem in them."""

import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

from packaging.requirements import Requirement
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from vllm_kiln._util.tables import Adds, Merges, Table
from vllm_kiln._util.user_files import UnquotedNumber, read_toml, user_path
from vllm_kiln.devices import variables
from vllm_kiln.devices.requirements import Direct
from vllm_kiln.devices.schema import Spec
from vllm_kiln.devices.team_checks import TeamCheck
from vllm_kiln.devices.values import conda_name, matches_any, package_name
from vllm_kiln.errors import UsageError, first_problems, suggestion
from vllm_kiln.site.scan_policy import ScanPolicy
from vllm_kiln.site.settings import Settings

_EXPECTED = {
    "list_type": 'must be a list, such as ["a", "b"].',
    "dict_type": "must be a table.",
    "model_type": "must be a table.",
    "bool_type": "must be true or false, without quotes.",
    "date_type": "must be a date such as 2026-11-01, without quotes.",
    "missing": "is required.",
}
AnyTable = TypeVar("AnyTable", bound=Table)


def read_spec(path: Path) -> tuple[Spec, list[str]]:
    """Return the file's spec and its problems. With problems, the spec has only `extends`."""
    return _validated(read_toml(path), path)


def read_checks(path: Path) -> list[TeamCheck]:
    if not path.is_file():
        raise UsageError(f"--checks {path}: there is no such file.", "Give a TOML file of [[checks]] tables.")
    spec, problems = _validated({"smoke": {"checks": user_path(path).name}}, user_path(path))
    if problems:
        raise UsageError("\n".join(problems).replace("smoke.checks", "checks"), "See docs/guides/test.md.")
    return spec.smoke.checks


def site_policy(settings: Settings) -> ScanPolicy:
    if settings.scan is None:
        return ScanPolicy()
    file, table = settings.scan
    spec, problems = _validated({"scan": table}, Path(file))
    if problems:
        raise UsageError("\n".join(problems), "See docs/reference/security.md.")
    return spec.scan


def _validated(document: dict[str, Any], path: Path) -> tuple[Spec, list[str]]:
    try:
        return Spec.model_validate(document, context={"folder": path.parent}), []
    except ValidationError as error:
        parent = document.get("extends")
        partial = Spec.model_construct(extends=parent if isinstance(parent, str) else "")
        return partial, first_problems(path, error.errors(), _describe)


def _describe(problem: ErrorDetails) -> str:
    return f"{_dotted_key(problem['loc'])}: {_wording(problem)}"


def _dotted_key(location: tuple[int | str, ...]) -> str:
    key = ""
    for part in location:
        if isinstance(part, int):
            key += f"[{part}]"
        elif part != "[key]":  # pydantic's mark for a problem in a table's key, and not in its value.
            key += f".{part}"
    return key.lstrip(".")


def _wording(problem: ErrorDetails) -> str:
    kind = problem["type"]
    value = problem["input"]
    location = problem["loc"]
    if kind == "extra_forbidden":
        return f"unknown key.{_nearest_key(location)}"
    if location == ("format",):
        return "this vllm-kiln reads format 1. Write format = 1, with no quotes, or upgrade it."
    if kind == "string_type" and isinstance(value, dict) and location[0] in ("labels", "files"):
        return 'a name with a dot needs quotes, as in "com.example.team" = "search".'
    if kind == "string_type" and not isinstance(value, list | dict):
        typed = value.text if isinstance(value, UnquotedNumber) else str(value).lower()
        return f'must be text. Quote it: "{typed}"'
    if kind == "value_error":
        return str(problem["ctx"]["error"])
    return _EXPECTED.get(kind) or problem["msg"].replace("Input should", "must") + "."


def _nearest_key(location: tuple[int | str, ...]) -> str:
    *table, typed = (part for part in location if isinstance(part, str))
    keys = list(_all_keys(Spec, ()))
    keys_of_table = [key[-1] for key in keys if list(key[:-1]) == table]
    nearest = suggestion(typed, keys_of_table)
    if nearest:
        return nearest
    other_tables = [".".join(key[:-1]) for key in keys if key[-1] == typed]
    if not other_tables:
        return " docs/reference/device-file.md lists the keys."
    places = [f"under [{name}]" if name else "above the first table" for name in other_tables]
    return f" It belongs {' or '.join(places)}."


def _all_keys(annotation: Any, prefix: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """The keys of a table, or of the tables in a list or union."""
    if isinstance(annotation, type(Table)):
        for name, field in annotation.model_fields.items():
            yield (*prefix, name)
            yield from _all_keys(field.annotation, (*prefix, name))
    for argument in typing.get_args(annotation):
        yield from _all_keys(argument, prefix)


def merge(parent: AnyTable, child: AnyTable, problems: list[str], prefix: str = "") -> AnyTable:
    """Tables merge key by key, and so do values marked `Adds` or `Merges` in their ways. Anything else replaces."""
    changes: dict[str, Any] = {}
    for name, field in type(child).model_fields.items():
        inherited = getattr(parent, name)
        own = getattr(child, name)
        adds = next((mark for mark in field.metadata if isinstance(mark, Adds)), None)
        merges = next((mark for mark in field.metadata if isinstance(mark, Merges)), None)
        if merges:
            changes[name] = _combined(merges, inherited, child, name, problems, prefix)
        elif adds:
            entries = {adds.identity(entry): entry for entry in inherited}
            for removed in getattr(child, adds.removed_by, []):
                if entries.pop(adds.identity(removed), None) is None:
                    hint = suggestion(removed, entries)
                    problems.append(f"{prefix}{adds.removed_by}: {removed!r} is not inherited.{hint}")
            staying = entries.keys() - {adds.identity(entry) for entry in own}
            kept = [entry for entry in inherited if adds.identity(entry) in staying]
            changes[name] = kept + list(dict.fromkeys(own))
        elif name not in child.model_fields_set:
            continue
        elif isinstance(own, Table) and isinstance(field.default, Table):
            changes[name] = merge(inherited, own, problems, f"{prefix}{name}.")
        elif isinstance(own, dict):
            changes[name] = {**inherited, **own}
        else:
            changes[name] = own
    return parent.model_copy(update=changes)


def _combined(merges: Merges, value: Any, child: Table, name: str, problems: list[str], prefix: str) -> Any:
    for removed in getattr(child, merges.removed_by, []):
        assert merges.remove is not None
        try:
            value = merges.remove(value, removed)
        except ValueError as error:
            problems.append(f"{prefix}{merges.removed_by}: {error}")
    try:
        return merges.combine(value, getattr(child, name)) if name in child.model_fields_set else value
    except ValueError as error:
        problems.append(f"{prefix}{name}.{error}")
        return value


def inconsistencies(spec: Spec) -> Iterator[str]:
    if spec.vllm.commit and spec.vllm.source == "base":
        yield (
            "vllm.commit: this device takes vLLM from its base image, so a commit cannot choose it. "
            "Name a base.image that has that commit, or add the change with `patches add`."
        )
    if not (spec.vllm.version or spec.vllm.commit):
        yield 'vllm.version: is missing. Set it, or start from another device: extends = "cpu".'
    if spec.vllm.source == "base" and not spec.base.image:
        yield 'vllm.source: "base" needs base.image.'
    if not spec.base.image and "python" not in map(conda_name, spec.base.conda):
        yield 'base.conda: names no Python. Add "python", or start from another device: extends = "cpu".'
    if spec.compiles_kernels and not (spec.base.image or spec.base.keep_headers):
        yield 'kernels.instruction_sets: compiling needs base.keep_headers and a compiler: extends = "cpu-native".'
    if "PATH" not in variables.plain_references(spec.env.get("PATH", "$PATH")):
        yield 'env.PATH: must keep the image\'s own folders, which have its Python. Write it as "/your/bin:${PATH}".'
    version = spec.vllm.version or "0"
    for entry in spec.python.packages:
        name = package_name(entry)
        if name == "vllm":
            if Direct.of(entry) or not Requirement(entry).specifier.contains(version, prereleases=True):
                yield (
                    f"python.packages: vLLM itself is chosen under [vllm], which has {spec.vllm.version}. "
                    "Set its version or source there, and list only its extras here, as in vllm[audio]."
                )
        elif matches_any(name, [*spec.python.forbidden, *spec.python.exclude]):
            yield f"python.packages: {name} is kept out of this image by python.forbidden or python.exclude."
