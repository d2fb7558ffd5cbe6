"""Fill the manual's reference tables from the code. Usage: python -m scripts.generate_docs

A page marks the place of each table with `<!-- generated: NAME -->` and `<!-- end generated -->`.
"""

from __future__ import annotations

import argparse
import csv
import inspect
import json
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import tomlkit
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from scripts import figures
from vllm_kiln._util.tables import Adds, Merges
from vllm_kiln.cli import parser as command_line
from vllm_kiln.cli.verbs import BY_TASK
from vllm_kiln.devices.explaining import descriptions_of
from vllm_kiln.devices.schema import Spec

CHECKOUT = Path(__file__).resolve().parents[1]
_TESTED = "docs/tested.toml"
_SWEPT = "docs/tested-vllm.csv"
_LEVEL_NAMES = {"cpu": "Tested on a CPU", "device": "Tested on its hardware", "rehearsal": "Rehearsed only"}
_OPTION_HEADER = ("Option", "Meaning")
_GROUP_PREFIX = "Options for "
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", date: "date", dict: "table"}


class DocsError(Exception):
    """The code or a page lacks something that a table needs."""


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(_escaped(cell) for cell in row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _escaped(cell: str) -> str:
    return cell.replace("|", r"\|")


def _code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def key_tables(model: type[BaseModel] = Spec, path: str = "", heading: str = "Top level") -> str:
    """A section for the model's own keys, then one for each table in it."""
    if not model.__doc__:
        raise DocsError(f"The class {model.__name__} needs a docstring.")
    descriptions = descriptions_of(model)
    rows = []
    inner_sections = []
    for name, field in model.model_fields.items():
        if inner := _table_in(field.annotation):
            header = f"[[{path}{name}]]" if get_origin(field.annotation) is list else f"[{path}{name}]"
            inner_sections.append(key_tables(inner, f"{path}{name}.", f"`{header}`"))
        if name in descriptions:
            rows.append((f"`{name}`", _type_cell(field), descriptions[name] + _default_sentence(field)))
        elif not inner:
            raise DocsError(f"The key {path}{name} needs a docstring on the line after its field.")
    table = markdown_table(("Key", "Type", "Meaning"), rows)
    return "\n\n".join([f"### {heading}", inspect.cleandoc(model.__doc__), table, *inner_sections])


def _table_in(annotation: Any) -> type[BaseModel] | None:
    if get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_table_in, get_args(annotation))), None)


def _type_cell(field: FieldInfo) -> str:
    adds_to_parent = any(isinstance(mark, Adds | Merges) for mark in field.metadata)
    return _type_name(field.annotation) + (" **+**" if adds_to_parent else "")


def _type_name(annotation: Any) -> str:
    kind, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if kind is Annotated:
        return _type_name(arguments[0])
    if kind is Literal:
        return _code(map(json.dumps, arguments))
    if kind is list:
        return f"list of {_type_name(arguments[0])}" if get_origin(arguments[0]) is Literal else "list"
    if kind in _TYPE_NAMES:
        return _TYPE_NAMES[kind]
    if arguments:  # A union.
        return " or ".join(_type_name(member) for member in arguments if member is not type(None))
    if _table_in(annotation):
        return "table"
    raise DocsError(f"The type {annotation} needs a name in _TYPE_NAMES.")


def _default_sentence(field: FieldInfo) -> str:
    if field.is_required():
        return " Required."
    return f" Default: `{json.dumps(field.default)}`." if field.default else ""


def command_tables() -> str:
    """An overview, each command's own options, then each named group of options once."""
    commands = dict(_commands(command_line.build_parser("vllm-kiln")[0]))
    tasks = {verb: task for task, verbs in BY_TASK.items() for verb in verbs}
    overview = [
        (tasks[name.split()[0]], _link(f"`{name}`"), _sentence(command.description))
        for name, command in commands.items()
    ]
    options = {name: _ungrouped_rows(command) for name, command in commands.items()}
    shared = [row for row in next(iter(options.values())) if all(row in rows for rows in options.values())]
    sections = [markdown_table(("Task", "Command", "Purpose"), overview)]
    sections += ["Every command takes these options:", markdown_table(_OPTION_HEADER, shared)]
    groups: dict[str, str] = {}
    for name, command in commands.items():
        own = markdown_table(_OPTION_HEADER, (row for row in options[name] if row not in shared))
        sections += [f"### `{name}`", own, command.epilog or ""]
        own_groups = dict(map(_group_section, _named_groups(command)))
        if own_groups:
            sections.append(f"It also takes the options for: {', '.join(map(_link, own_groups))}.")
        for heading, section in own_groups.items():
            if groups.setdefault(heading, section) != section:
                raise DocsError(f"{heading} differ between commands. Give each group its own title.")
    return "\n\n".join(filter(None, [*sections, *groups.values()]))


def _link(heading: str) -> str:
    anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    return f"[{heading.removeprefix(_GROUP_PREFIX)}](#{anchor})"


def _commands(
    parser: argparse.ArgumentParser, words: Sequence[str] = ()
) -> Iterator[tuple[str, argparse.ArgumentParser]]:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, subparser in action.choices.items():
                yield from _commands(subparser, [*words, word])
            return
    yield " ".join(words), parser


def _named_groups(command: argparse.ArgumentParser) -> list[argparse._ArgumentGroup]:
    return [
        group for group in command._action_groups if group not in (command._positionals, command._optionals)
    ]


def _group_section(group: argparse._ArgumentGroup) -> tuple[str, str]:
    heading = f"{_GROUP_PREFIX}{group.title}"
    table = markdown_table(_OPTION_HEADER, _option_rows(group._group_actions))
    return heading, "\n\n".join(filter(None, [f"### {heading}", group.description, table]))


def _ungrouped_rows(command: argparse.ArgumentParser) -> list[tuple[str, str]]:
    return list(_option_rows([*command._positionals._group_actions, *command._optionals._group_actions]))


def _option_rows(actions: Iterable[argparse.Action]) -> Iterator[tuple[str, str]]:
    for action in actions:
        if isinstance(action, argparse._HelpAction):
            continue
        value = "|".join(action.choices) if action.choices else str(action.metavar or "")
        spellings = [f"{flag} {value}".strip() for flag in action.option_strings] or [value]
        # Python 3.10 appends this to the help of a flag that has a --no- form.
        meaning = _sentence((action.help or "").removesuffix(" (default: %(default)s)"))
        yield _code(spellings), meaning + (" Required." if action.required else "")


def _sentence(text: str | None) -> str:
    text = (text or "").rstrip(".")
    if text.startswith("(") and text.endswith(")"):
        text = text[1:-1]
    is_word = re.match(r"[a-z]+\b(?!/)", text)  # A value such as linux/amd64 keeps its case.
    return f"{text[0].upper()}{text[1:]}." if is_word else f"{text}."


def _tool_json(*words: str) -> Any:
    command = [sys.executable, "-m", "vllm_kiln", *words, "--json"]
    return json.loads(subprocess.check_output(command, cwd=CHECKOUT))


def device_table() -> str:
    rows = [
        (f"`{device['name']}`", device["description"], device["vllm"], f"`{device['base']}`")
        for device in _tool_json("list")
    ]
    return markdown_table(("Device", "For", "vLLM", "Base image"), rows)


def tested_table() -> str:
    records = tomlkit.parse((CHECKOUT / _TESTED).read_text(encoding="utf-8")).unwrap()
    recorded = {name for record in records["devices"] for name in record["names"]}
    built_in = {device["name"] for device in _tool_json("list")}
    if recorded != built_in:
        raise DocsError(f"{_TESTED} and the built-in devices differ in {sorted(recorded ^ built_in)}.")
    rows = [
        (_code(record["names"]), _LEVEL_NAMES[record["level"]], record["details"])
        for record in records["devices"]
    ]
    rows.append(_swept_releases())
    rows += [(record["subject"], record["level"], record["details"]) for record in records["others"]]
    return markdown_table(("Subject", "How far", "Details"), rows)


def _swept_releases() -> tuple[str, str, str]:
    results = list(csv.DictReader((CHECKOUT / _SWEPT).read_text(encoding="utf-8").splitlines()))
    passed = [result for result in results if result["Result"] == "passed"]
    in_image = [result for result in passed if result["Ran in"] == "image"]
    details = (
        f"[{len(passed)} of {len(results)} releases](../{Path(_SWEPT).name}) passed: {len(in_image)} in an image, "
        "and the others from the same lock on the host."
    )
    return f"vLLM {results[-1]['vLLM']} to {results[0]['vLLM']} on `cpu`", _LEVEL_NAMES["cpu"], details


def patch_table() -> str:
    patches = sorted(_tool_json("patches", "list")["patches"], key=lambda patch: patch["id"])
    rows = [
        (
            f"[`{patch['id']}`](../../{Path(patch['file']).relative_to(CHECKOUT).as_posix()})",
            _code(name + versions for name, versions in patch["versions"].items()) or "Any version",
            f"{patch['reason'].rstrip('.')}.",
        )
        for patch in patches
    ]
    return markdown_table(("Patch", "Applies to", "The problem that it fixes"), rows)


def build_figures() -> str:
    return markdown_table(
        ("Measurement", "Docker", "vllm-kiln", "Dockerfile", "Ratio"), figures.paired_rows()
    )


def other_figures() -> str:
    return markdown_table(("Measurement", "Result"), figures.single_rows())


REGIONS: dict[str, tuple[str, Callable[[], str]]] = {
    "keys": ("docs/reference/device-file.md", key_tables),
    "commands": ("docs/reference/commands.md", command_tables),
    "devices": ("docs/reference/devices.md", device_table),
    "tested": ("docs/reference/devices.md", tested_table),
    "patches": ("docs/reference/patches.md", patch_table),
    "build figures": ("docs/reference/performance.md", build_figures),
    "headline figures": ("README.md", figures.headlines),
    "other figures": ("docs/reference/performance.md", other_figures),
}


def with_region(page: str, name: str, content: str) -> str:
    start = f"<!-- generated: {name} -->"
    end = "<!-- end generated -->"
    before, _, rest = page.partition(start)
    if end not in rest:
        raise DocsError(f"The page needs the lines {start} and {end}.")
    return f"{before}{start}\n\n{content}\n\n{rest[rest.index(end) :]}"


def main() -> None:
    for name, (file, generate) in REGIONS.items():
        path = CHECKOUT / file
        page = path.read_text(encoding="utf-8")
        try:
            fresh = with_region(page, name, generate())
        except DocsError as error:
            sys.exit(f"error: {file}: {error}")
        if fresh != page:
            path.write_text(fresh, encoding="utf-8")
            print(f"Updated {file}")


if __name__ == "__main__":
    main()
