"""Read the settings that users already keep for conda, pip and uv, as fields of `Site`."""

from __future__ import annotations

import configparser
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vllm_kiln.errors import UsageError
from vllm_kiln.toml_files import read_text, read_toml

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


def config_home(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("XDG_CONFIG_HOME") or _home(environment) / ".config")


def settings(environment: Mapping[str, str], folder: Path) -> Iterator[dict[str, Any]]:
    """Yield the settings of each source, the weakest first."""
    yield _conda(environment)
    for path in _pip_files(environment):
        yield _fields(_pip_options(path))
    for path in _uv_files(environment, folder):
        yield _fields(_uv_options(path))
    for prefix in ("PIP_", "UV_"):
        named = {
            name: value
            for name, value in sorted(environment.items(), reverse=True)
            if name.startswith(prefix)
        }
        yield _fields({name.removeprefix(prefix).lower().replace("_", "-"): named[name] for name in named})


def _home(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("HOME") or Path.home())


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
    candidates = [Path("/etc/xdg/pip/pip.conf"), Path("/etc/pip.conf"), _home(environment) / ".pip/pip.conf"]
    candidates += [config_home(environment) / "pip/pip.conf", Path(sys.prefix, "pip.conf")]
    return [path for path in (*candidates, *([Path(named)] if named else [])) if os.path.isfile(path)]


def _pip_options(path: Path) -> dict[str, str]:
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read_string(read_text(path), source=str(path))
    except configparser.Error as error:
        raise UsageError(f"pip's settings cannot be read: {error}", f"Correct {path}.") from None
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
    options = {**document, **document.get("pip", {})}
    for index in options.pop("index", []):
        if index.get("default"):
            options["index-url"] = index["url"]
        elif not index.get("explicit"):
            options.setdefault("extra-index-url", []).append(index["url"])
    return options


def _conda(environment: Mapping[str, str]) -> dict[str, str]:
    """Mirrors publish one of two lines for `.condarc`; both give a root that holds `conda-forge`."""
    root = environment.get("CONDA_CHANNEL_ALIAS", "")
    path = Path(environment.get("CONDARC") or _home(environment) / ".condarc")
    if not root and os.path.isfile(path):
        text = read_text(path)
        for key in (r"[ \t]+conda-forge", "channel_alias"):
            if found := re.search(rf"""^{key}:[ \t]*["']?(https?://[^\s"']+)""", text, re.MULTILINE):
                root = found[1]
                break
    return {"conda_channel": f"{root.rstrip('/')}/conda-forge"} if root else {}
