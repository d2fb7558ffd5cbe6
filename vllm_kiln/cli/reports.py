"""What `show`, `diff`, `releases` and `clean` print."""

from __future__ import annotations

import os
from collections.abc import Sequence
from itertools import groupby, zip_longest
from typing import TYPE_CHECKING, Any

import tomlkit

from vllm_kiln.cli.summaries import columns
from vllm_kiln.evidence.records import megabytes

if TYPE_CHECKING:
    from vllm_kiln.commands.clean import Cleaning
    from vllm_kiln.commands.differences import Change, Difference
    from vllm_kiln.devices.device import Device
    from vllm_kiln.devices.explaining import Setting
    from vllm_kiln.publishing.listing import Listed

_MOST_FILES = 50


def settings(found: Sequence[Setting]) -> str:
    """As TOML, with each value's file in a comment."""
    lines = []
    top_level_first = sorted(found, key=lambda setting: len(setting.key) > 1)
    for table, rows in groupby(top_level_first, _table_of):
        if table:
            lines += ["", f"[{table}]"]
        for key, group in groupby(rows, lambda setting: setting.key[1:] or setting.key):
            name = ".".join(tomlkit.key(part).as_string() for part in key)
            values = list(group)
            if values[0].is_entry:
                lines.append(f"{name} = [")
                lines += [f"  {text},  # {_short(file)}" for text, file in _entry_lines(values)]
                lines.append("]")
            else:
                lines.append(f"{name} = {_toml(values[0].value)}  # {_short(values[0].file)}")
    return "\n".join(lines)


def _entry_lines(entries: Sequence[Setting]) -> list[tuple[str, str]]:
    """Each line's text and file. A flag's values stand on its line."""
    lines: list[tuple[str, str]] = []
    for entry in entries:
        text = _toml(entry.value)
        if (
            entry.key[-1] == "args"
            and not entry.value.startswith("--")
            and lines
            and lines[-1][1] == entry.file
        ):
            text = f"{lines.pop()[0]}, {text}"
        lines.append((text, entry.file))
    return lines


def _table_of(setting: Setting) -> str:
    return setting.key[0] if len(setting.key) > 1 else ""


def _toml(value: Any) -> str:
    array = tomlkit.array()
    array.append(value)
    return array.as_string()[1:-1]


def _short(file: str) -> str:
    return file.removeprefix(os.getcwd() + os.sep)


def settings_document(device: Device, found: Sequence[Setting]) -> dict[str, Any]:
    spec: dict[str, Any] = {}
    for setting in found:
        *tables, name = setting.key
        table = spec
        for part in tables:
            table = table.setdefault(part, {})
        if setting.is_entry:
            table[name] = [*table.get(name, ()), setting.value]
        else:
            table[name] = setting.value
    values = [
        {"key": ".".join(setting.key), "value": setting.value, "file": setting.file} for setting in found
    ]
    return {
        "format": 1,
        "device": device.name,
        "files": list(map(str, device.files)),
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
        "Model": result.model,
        "Configuration": result.configuration,
        "Labels": result.labels,
        "Files": result.files[:_MOST_FILES],
    }
    lines = [f"{result.a} -> {result.b}"]
    for title, changes in sections.items():
        if changes:
            lines += [title, *map(_change, changes)]
    if len(result.files) > _MOST_FILES:
        lines.append(f"  and {len(result.files) - _MOST_FILES} more, which --json lists")
    if not any(sections.values()):
        subject = "The parts that were compared" if result.not_compared else "Their contents"
        lines.append(f"{subject} do not differ.")
    if result.not_compared:
        lines += ["Not compared", *(f"  {text}" for text in result.not_compared)]
    sizes = [_size(key, size) for key, size in result.size.items()]
    lines.append(f"Size: {' -> '.join(sizes)}")
    lines.append(f"Evidence: {' -> '.join(result.evidence.values())}")
    return "\n".join([*lines, *result.notes])


def _size(key: str, size: int | None) -> str:
    if size is None:
        return "not built"
    return f"{megabytes(size)} compressed" if key.endswith("_compressed") else megabytes(size)


def _change(change: Change) -> str:
    name = f"{change.name} ({change.kind})" if change.kind not in ("", "python", "layer") else change.name
    if change.a is None or change.b is None:
        return f"  {'+' if change.a is None else '-'} {name} {change.a or change.b or ''}"
    if change.kind == "layer":  # Most often the mode, the owner and the time are equal.
        pairs = zip_longest(change.a.split(), change.b.split(), fillvalue="")
        differing = [(one, other) for one, other in pairs if one != other]
        old = " ".join(one for one, _ in differing)
        new = " ".join(other for _, other in differing)
        return f"  ~ {name} {old} -> {new}"
    return f"  ~ {name} {change.a} -> {change.b}"


def releases(repository: str, listed: Sequence[Listed]) -> str:
    if not listed:
        return f"{repository} has no releases or candidates."
    rows = [("DEVICE", "VLLM", "REVISION", "DIGEST", "TESTED", "EVIDENCE", "COMMIT", "ALIASES")]
    for entry in listed:
        commit, dirty, _ = entry.commit.partition("-dirty")
        row = (
            entry.device,
            entry.vllm,
            f"r{entry.revision}" if entry.revision else "candidate",
            entry.digest[:19],
            f"{entry.date:%Y-%m-%d %H:%M}" if entry.date else "",
            "blocked" if entry.blocked else entry.level,
            commit[:12] + dirty,
            ", ".join(entry.aliases if entry.revision else [entry.tag, *entry.aliases]),
        )
        rows.append(row)
    return columns(rows)


def repository_cleaning(result: Cleaning, is_dry_run: bool) -> str:
    verb = "Would delete" if is_dry_run else "Deleted"
    lines = [f"{verb} {tag}" for tag in result.images]
    lines += [f"Kept: {sentence}" for sentence in result.kept]
    lines.append(f"{verb} {len(result.images)} candidates and {result.documents} documents.")
    if result.images and not is_dry_run:
        lines.append("The registry frees their layers at its next garbage collection.")
    return "\n".join(lines)


def cleaning(result: Cleaning, is_dry_run: bool) -> str:
    verb = "Would remove" if is_dry_run else "Removed"
    lines = [f"{verb} {tag}" for tag in result.images]
    lines += [f"Kept {tag}, which a container uses" for tag in result.in_use]
    lines.append(f"{verb} {len(result.images)} images, and {megabytes(result.file_bytes)} of downloads.")
    hint = "BuildKit keeps its own copy of each layer. `docker builder prune` frees those, and your other builds' too."
    return "\n".join([*lines, hint] if result.images else lines)
