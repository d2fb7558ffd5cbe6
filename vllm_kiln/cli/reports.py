"""What `show`, `diff` and `clean` print."""

from __future__ import annotations

import os
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

import tomlkit

from vllm_kiln.evidence.records import megabytes

if TYPE_CHECKING:
    from vllm_kiln.commands.clean import Cleaning
    from vllm_kiln.commands.differences import Change, Difference
    from vllm_kiln.devices.catalog import Device
    from vllm_kiln.devices.explaining import Setting

_MOST_FILES = 50


def settings(found: Sequence[Setting]) -> str:
    """As TOML, with each value's file in a comment."""
    lines = []
    for table, rows in groupby(sorted(found, key=lambda it: len(it.key) > 1), lambda it: it.key[:-1][:1]):
        lines += ["", f"[{table[0]}]"] if table else []
        for key, group in groupby(rows, lambda it: it.key[1:] or it.key):
            name, values = ".".join(tomlkit.key(part).as_string() for part in key), list(group)
            if values[0].is_entry:
                lines += [
                    f"{name} = [",
                    *(f"  {_toml(it.value)},  # {_short(it.file)}" for it in values),
                    "]",
                ]
            else:
                lines.append(f"{name} = {_toml(values[0].value)}  # {_short(values[0].file)}")
    return "\n".join(lines)


def _toml(value: Any) -> str:
    array = tomlkit.array()
    array.append(value)
    return array.as_string()[1:-1]


def _short(file: str) -> str:
    return file.removeprefix(os.getcwd() + os.sep)


def settings_document(device: Device, found: Sequence[Setting]) -> dict[str, Any]:
    spec: dict[str, Any] = {}
    for it in found:
        table = spec
        for part in it.key[:-1]:
            table = table.setdefault(part, {})
        table[it.key[-1]] = [*table.get(it.key[-1], ()), it.value] if it.is_entry else it.value
    values = [{"key": ".".join(it.key), "value": it.value, "file": it.file} for it in found]
    return {
        "format": 1,
        "device": device.name,
        "files": list(map(str, device.chain)),
        "spec": spec,
        "values": values,
    }


def difference(result: Difference) -> str:
    sections = {
        "Base": [result.base] if result.base else [],
        "Packages": result.packages,
        "Patches": result.patches,
        "Variables": result.variables,
        "Settings": result.settings,
        "Labels": result.labels,
        "Files": result.files[:_MOST_FILES],
    }
    lines = [f"{result.a} -> {result.b}"]
    for title, changes in sections.items():
        lines += [title, *map(_change, changes)] if changes else []
    lines += [f"  and {len(result.files) - _MOST_FILES} more, which --json lists"] * bool(
        result.files[_MOST_FILES:]
    )
    lines += [] if any(sections.values()) else ["Their contents do not differ."]
    sizes = (
        "not built" if it is None else megabytes(it) + " compressed" * ("_" in side)
        for side, it in result.size.items()
    )
    return "\n".join(
        [
            *lines,
            f"Size: {' -> '.join(sizes)}",
            f"Evidence: {' -> '.join(result.evidence.values())}",
            *result.notes,
        ]
    )


def _change(change: Change) -> str:
    name = f"{change.name} ({change.kind})" if change.kind not in ("", "python") else change.name
    if change.a is None or change.b is None:
        return f"  {'+' if change.a is None else '-'} {name} {change.a or change.b or ''}"
    return f"  ~ {name} {change.a} -> {change.b}"


def cleaning(result: Cleaning, is_dry_run: bool) -> str:
    verb = "Would remove" if is_dry_run else "Removed"
    lines = [f"{verb} {tag}" for tag in result.images]
    lines += [f"Kept {tag}, which a container uses" for tag in result.in_use]
    lines.append(f"{verb} {len(result.images)} images, and {megabytes(result.file_bytes)} of downloads.")
    hint = "BuildKit keeps its own copy of each layer. `docker builder prune` frees those, and your other builds' too."
    return "\n".join([*lines, hint] if result.images else lines)
