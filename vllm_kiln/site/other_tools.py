"""Read the settings that users already keep for pip and uv, as fields of `Site`."""

from __future__ import annotations

import configparser
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vllm_kiln.errors import UsageError
from vllm_kiln.toml_files import read_toml
from vllm_kiln.user_files import read_text, without_long_gaps

# Option name in pip's and uv's settings -> field of Site.
_TEXT_OPTIONS = {"index-url": "python_index", "default-index": "python_index", "proxy": "proxy"}
_LIST_OPTIONS = {
    "extra-index-url": "extra_python_indexes",
    "index": "extra_python_indexes",
    "find-links": "find_links",
    "trusted-host": "insecure_hosts",
    "insecure-host": "insecure_hosts",
    "allow-insecure-host": "insecure_hosts",
}
_INDEX_NAME = re.compile(r"^[\w.-]+=")
Source = tuple[str, dict[str, Any]]
"""Where some settings are written, and their values."""


def home(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("HOME") or os.path.expanduser("~"))


def config_home(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("XDG_CONFIG_HOME") or home(environment) / ".config")


def settings(environment: Mapping[str, str], folder: Path) -> Iterator[Source]:
    """The weakest source comes first."""
    for path in _pip_files(environment):
        yield str(path), _fields(_pip_options(path))
    for path in _uv_files(environment, folder):
        yield str(path), _fields(_uv_options(path))
    for prefix in ("PIP_", "UV_"):
        for name in sorted((name for name in environment if name.startswith(prefix)), reverse=True):
            yield name, _fields({name.removeprefix(prefix).lower().replace("_", "-"): environment[name]})


def _fields(options: Mapping[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for option, value in options.items():
        if value == "":
            continue
        if option in _TEXT_OPTIONS:
            fields[_TEXT_OPTIONS[option]] = _INDEX_NAME.sub("", value)
        elif option in _LIST_OPTIONS:
            items = value.split() if isinstance(value, str) else value
            fields[_LIST_OPTIONS[option]] = tuple(_INDEX_NAME.sub("", item) for item in items)
        elif option == "no-index":
            fields["no_index"] = str(value).lower() in ("1", "true", "yes", "on")
        elif option == "cert" and not os.path.isdir(value):
            fields["ca_bundles"] = (os.path.expanduser(value),)
    if "find_links" in fields:  # pip passes over a folder that is not there; uv would stop.
        links = (os.path.expanduser(link.removeprefix("file://")) for link in fields["find_links"])
        fields["find_links"] = tuple(
            link if "://" in link else os.path.abspath(link)
            for link in links
            if "://" in link or os.path.isdir(link)
        )
    return fields


def _pip_files(environment: Mapping[str, str]) -> list[Path]:
    named = environment.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    candidates = [Path("/etc/xdg/pip/pip.conf"), Path("/etc/pip.conf"), home(environment) / ".pip/pip.conf"]
    candidates += [config_home(environment) / "pip/pip.conf", Path(sys.prefix, "pip.conf")]
    return [path for path in (*candidates, *([Path(named)] if named else [])) if os.path.isfile(path)]


def _pip_options(path: Path) -> dict[str, str]:
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read_string(without_long_gaps(read_text(path)))
    except configparser.Error as error:
        # The library's own message quotes the line, which may hold a password.
        line = getattr(error, "lineno", None) or getattr(error, "errors", [(1, "")])[0][0]
        raise UsageError(
            f"{path}: pip's settings cannot be read at line {line}.",
            "Write each as `name = value`, beneath a line such as [global].",
        ) from None
    sections = (section for section in ("global", "install") if parser.has_section(section))
    return {key.replace("_", "-"): value for section in sections for key, value in parser.items(section)}


def _uv_files(environment: Mapping[str, str], folder: Path) -> list[Path]:
    if named := environment.get("UV_CONFIG_FILE"):
        return [Path(named)]
    if environment.get("UV_NO_CONFIG"):
        return []
    candidates = (Path("/etc/uv/uv.toml"), config_home(environment) / "uv/uv.toml", folder / "uv.toml")
    return [path for path in candidates if os.path.isfile(path)]


def _uv_options(path: Path) -> dict[str, Any]:
    document = read_toml(path)
    if not isinstance(document.get("pip", {}), dict):
        raise UsageError(f"{path}: pip: must be a table.")
    options = {**document, **document.get("pip", {})}
    indexes = options.pop("index", [])
    if not isinstance(indexes, list) or not all(_is_index(index) for index in indexes):
        raise UsageError(
            f"{path}: index: each needs a url.", 'Write [[index]], and beneath it url = "https://...".'
        )
    for option, value in options.items():
        items = value if option in _LIST_OPTIONS and isinstance(value, list) else [value]
        if option in (*_TEXT_OPTIONS, *_LIST_OPTIONS, "cert") and not all(isinstance(i, str) for i in items):
            expected = "a list of quoted addresses" if option in _LIST_OPTIONS else "quoted text"
            raise UsageError(f"{path}: {option}: must be {expected}.")
    for index in indexes:
        if index.get("default"):
            options["index-url"] = index["url"]
        elif not index.get("explicit"):
            extra = options.get("extra-index-url", [])
            options["extra-index-url"] = [*(extra.split() if isinstance(extra, str) else extra), index["url"]]
    return options


def _is_index(entry: object) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("url"), str) and bool(entry["url"])
