"""Find the site's mirror of conda-forge in conda's and mamba's settings."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from vllm_kiln.errors import UsageError
from vllm_kiln.site.other_tools import Source, home
from vllm_kiln.user_files import read_text

_CHANNEL = "conda-forge"


def settings(environment: Mapping[str, str]) -> Iterator[Source]:
    """The weakest source comes first."""
    named = environment.get("CONDARC")
    files = [Path(named)] if named else [home(environment) / name for name in (".mambarc", ".condarc")]
    for path in filter(os.path.isfile, files):
        mirrors = (_expanded(mirror, environment) for mirror in _mirrors(_read(path), path))
        if mirror := next((m for m in mirrors if m.startswith(("http://", "https://"))), None):
            yield str(path), {"conda_channel": mirror}
    if root := environment.get("CONDA_CHANNEL_ALIAS"):
        yield "CONDA_CHANNEL_ALIAS", {"conda_channel": _under(root)}


def _read(path: Path) -> dict[str, Any]:
    try:
        document = yaml.load(read_text(path), yaml.BaseLoader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        # The library's own message quotes the line, which may hold a password.
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise UsageError(
            f"{path}: not valid YAML{where}.", "Correct it. Indent with spaces, not tabs."
        ) from None
    if not isinstance(document, dict):
        raise UsageError(f"{path}: it must hold keys and their values, such as `channel_alias: ADDRESS`.")
    return document


def _mirrors(document: dict[str, Any], path: Path) -> Iterator[str]:
    """Every address that the file gives for the channel, the one that conda or mamba would use first."""

    def texts(key: str, *, by_name: bool = False) -> list[str]:
        value = document.get(key) or {}
        if by_name and not isinstance(value, dict) and value not in ("null", "~"):
            raise UsageError(f"{path}: {key}: must map each channel's name to its address.")
        value = (value.get(_CHANNEL) if by_name and isinstance(value, dict) else value) or []
        items: list[Any] = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in items):
            raise UsageError(f"{path}: {key}: must be an address, or a list of them.")
        return items

    def listed(key: str) -> list[str]:
        entries = (re.sub(r"/(linux-\w+|noarch)$", "", entry.rstrip("/")) for entry in texts(key))
        return [entry for entry in entries if _CHANNEL in entry.rpartition("/")[2]]

    yield from texts("mirrored_channels", by_name=True)
    yield from listed("channels")[:1]
    yield from texts("custom_multichannels", by_name=True)
    yield from map(_under, (*texts("custom_channels", by_name=True), *texts("channel_alias")))
    yield from (*listed("channels"), *listed("default_channels"))


def _under(root: str) -> str:
    return f"{root.rstrip('/')}/{_CHANNEL}"


def _expanded(address: str, environment: Mapping[str, str]) -> str:
    """conda fills in variables, which is how its manual keeps a password out of the file."""
    return re.sub(
        r"\$\{(\w+)\}|\$(\w+)", lambda found: environment.get(found[1] or found[2], found[0]), address
    )
