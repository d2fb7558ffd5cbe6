"""Read the settings that users already keep for pip, uv, conda and mamba."""

import configparser
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_kiln._util.masking import is_misread
from vllm_kiln._util.user_files import pasted_text_remedy, read_text, read_toml, without_long_gaps
from vllm_kiln.errors import UsageError
from vllm_kiln.site.addresses import with_login

# Option name in pip's and uv's settings -> field of Settings.
_TEXT_OPTIONS = {"index-url": "python_index", "index-strategy": "index_strategy", "proxy": "proxy"}
_LIST_OPTIONS = {
    "extra-index-url": "pip_indexes",
    "find-links": "find_links",
    "trusted-host": "insecure_hosts",
    "insecure-host": "insecure_hosts",
    "allow-insecure-host": "insecure_hosts",
}
_NAMED_INDEX = re.compile(r"(?P<name>[\w.-]+)=(?P<url>.*)")
Source = tuple[str, dict[str, Any]]
"""Where some settings are written, and their values."""
_CHANNEL = "conda-forge"


@dataclass(frozen=True)
class UvIndex:
    address: str
    """With the login that uv's variables give for its name."""
    name: str = ""
    is_extra: bool = True
    ignores_403: bool = False


def home(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("HOME") or os.path.expanduser("~"))


def config_home(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("XDG_CONFIG_HOME") or home(environment) / ".config")


def pip_and_uv_settings(environment: Mapping[str, str], folder: Path) -> Iterator[Source]:
    """The weakest source comes first. Extra indexes come as `pip_indexes` and `uv_indexes`, which both count."""
    for path in _pip_files(environment):
        yield str(path), _as_settings(_pip_options(path))
    for path in _uv_files(environment, folder):
        yield str(path), _as_uv_settings(_uv_options(path), environment)
    pip_variables = [name for name in environment if name.startswith("PIP_")]
    for name in sorted(pip_variables, reverse=True):
        yield name, _as_settings({_option_of(name): environment[name]})
    uv_variables = [name for name in environment if name.startswith("UV_") and name != "UV_INDEX"]
    uv_variables.sort(reverse=True)
    if "UV_INDEX" in environment:  # Its indexes go before those of every other variable.
        uv_variables.append("UV_INDEX")
    for name in uv_variables:
        yield name, _as_uv_settings(_uv_variable_options(name, environment[name]), environment)


def _option_of(variable: str) -> str:
    """`PIP_INDEX_URL` sets the option `index-url`."""
    return variable.partition("_")[2].lower().replace("_", "-")


def _uv_variable_options(variable: str, value: str) -> dict[str, Any]:
    """What a uv.toml would say to the same effect."""
    option = _option_of(variable)
    if option not in ("index", "default-index"):
        return {option: value}
    indexes = []
    for entry in value.split():
        named = _NAMED_INDEX.fullmatch(entry)
        name = named["name"] if named else ""
        url = named["url"] if named else entry
        indexes.append({"name": name, "url": url, "default": option == "default-index"})
    return {"index": indexes}


def _as_uv_settings(options: Mapping[str, Any], environment: Mapping[str, str]) -> dict[str, Any]:
    fields = _as_settings(options)
    indexes = []
    for entry in options.get("index", ()):
        index = _uv_index(entry, environment)
        indexes.append(index)
        if entry.get("default"):
            fields["python_index"] = index.address
    indexes += map(UvIndex, fields.pop("pip_indexes", ()))
    return fields | {"uv_indexes": indexes}


def _uv_index(entry: Mapping[str, Any], environment: Mapping[str, str]) -> UvIndex:
    address = entry["url"]
    name = str(entry.get("name", ""))
    variable = f"UV_INDEX_{re.sub('[^A-Z0-9]', '_', name.upper())}"
    user = environment.get(f"{variable}_USERNAME", "")
    password = environment.get(f"{variable}_PASSWORD", "")
    if name and (user or password) and not is_misread(address):
        address = with_login(address, user, password)
    ignored_codes = entry.get("ignore-error-codes")
    return UvIndex(
        address,
        name,
        is_extra=not (entry.get("default") or entry.get("explicit")),
        ignores_403=isinstance(ignored_codes, list) and 403 in ignored_codes,
    )


def _as_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for option, value in options.items():
        if value == "":
            continue
        if option in _TEXT_OPTIONS:
            fields[_TEXT_OPTIONS[option]] = value
        elif option in _LIST_OPTIONS:
            items = value.split() if isinstance(value, str) else value
            fields[_LIST_OPTIONS[option]] = tuple(items)
        elif option == "no-index":
            fields["no_index"] = str(value).lower() in ("1", "true", "yes", "on")
        elif option == "cert" and not os.path.isdir(value):
            fields["ca_bundles"] = (os.path.expanduser(value),)
    if "find_links" in fields:
        fields["find_links"] = tuple(_usable_links(fields["find_links"]))
    return fields


def _usable_links(links: Iterable[str]) -> Iterator[str]:
    """pip ignores a folder that is not there, but uv would stop."""
    for link in links:
        location = os.path.expanduser(link.removeprefix("file://"))
        if "://" in location:
            yield location
        elif os.path.isdir(location):
            yield os.path.abspath(location)


def _pip_files(environment: Mapping[str, str]) -> list[Path]:
    named = environment.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    candidates = [
        Path("/etc/xdg/pip/pip.conf"),
        Path("/etc/pip.conf"),
        home(environment) / ".pip/pip.conf",
        config_home(environment) / "pip/pip.conf",
        Path(sys.prefix, "pip.conf"),
    ]
    if named:
        candidates.append(Path(named))
    return [path for path in candidates if os.path.isfile(path)]


def _pip_options(path: Path) -> dict[str, str]:
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read_string(without_long_gaps(read_text(path)))
    except configparser.Error as error:
        # The library's own message quotes the line, which may contain a password.
        line = getattr(error, "lineno", None) or getattr(error, "errors", [(1, "")])[0][0]
        raise UsageError(
            f"{path}: pip's settings cannot be read at line {line}.",
            "Write each as `name = value`, under a line such as [global].",
        ) from None
    options = {}
    for section in ("global", "install"):
        if parser.has_section(section):
            for key, value in parser.items(section):
                options[key.replace("_", "-")] = value
    return options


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
    indexes = options.get("index", [])
    if not isinstance(indexes, list) or not all(_is_index(index) for index in indexes):
        raise UsageError(
            f"{path}: index: each needs a url.", 'Write [[index]], and under it url = "https://...".'
        )
    for option, value in options.items():
        if option not in (*_TEXT_OPTIONS, *_LIST_OPTIONS, "cert"):
            continue
        items = value if option in _LIST_OPTIONS and isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in items):
            expected = "a list of quoted URLs" if option in _LIST_OPTIONS else "quoted text"
            raise UsageError(f"{path}: {option}: must be {expected}.")
    return options


def _is_index(entry: object) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("url"), str) and bool(entry["url"])


def conda_settings(environment: Mapping[str, str]) -> Iterator[Source]:
    """The weakest source comes first."""
    named = environment.get("CONDARC")
    files = [Path(named)] if named else [home(environment) / name for name in (".mambarc", ".condarc")]
    for path in filter(os.path.isfile, files):
        for written in _mirrors(_read_condarc(path), path):
            mirror = _expanded(written, environment)
            if mirror.startswith(("http://", "https://")):
                yield str(path), {"conda_channel": mirror}
                break
    if root := environment.get("CONDA_CHANNEL_ALIAS"):
        yield "CONDA_CHANNEL_ALIAS", {"conda_channel": _channel_at(root)}


def _read_condarc(path: Path) -> dict[str, Any]:
    import yaml  # The bootstrap has yet to install it.

    text = read_text(path)
    try:
        document = yaml.load(text, yaml.BaseLoader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        # The library's own message quotes the line, which may contain a password.
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise UsageError(f"{path}: not valid YAML{where}.", _yaml_remedy(text)) from None
    if not isinstance(document, dict):
        raise UsageError(f"{path}: it must contain keys and their values, such as `channel_alias: URL`.")
    return document


def _yaml_remedy(text: str) -> str:
    """A YAML parser often stops well below the line that is at fault."""
    for number, line in enumerate(text.split("\n"), start=1):
        remedy = pasted_text_remedy(line)
        if remedy and not line.lstrip().startswith("#"):
            return f"Look at line {number}. {remedy}"
    return "Correct it. Indent with spaces, not tabs."


def _mirrors(document: dict[str, Any], path: Path) -> Iterator[str]:
    """Every address that the file gives for the channel, the one that conda or mamba would use first."""

    def texts(key: str, *, by_name: bool = False) -> list[str]:
        value = document.get(key) or {}
        if by_name and isinstance(value, dict):
            value = value.get(_CHANNEL)
        elif by_name and value not in ("null", "~"):
            raise UsageError(f"{path}: {key}: must map each channel's name to its URL.")
        if not value:
            return []
        items: list[Any] = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in items):
            raise UsageError(f"{path}: {key}: must be a URL, or a list of them.")
        return items

    def listed(key: str) -> list[str]:
        entries = (re.sub(r"/(linux-\w+|noarch)$", "", entry.rstrip("/")) for entry in texts(key))
        return [entry for entry in entries if _CHANNEL in entry.rpartition("/")[2]]

    yield from texts("mirrored_channels", by_name=True)
    yield from listed("channels")[:1]
    yield from texts("custom_multichannels", by_name=True)
    yield from map(_channel_at, (*texts("custom_channels", by_name=True), *texts("channel_alias")))
    yield from (*listed("channels"), *listed("default_channels"))


def _channel_at(root: str) -> str:
    return f"{root.rstrip('/')}/{_CHANNEL}"


def _expanded(address: str, environment: Mapping[str, str]) -> str:
    """conda fills in variables, which is how its manual keeps a password out of the file."""
    return re.sub(
        r"\$\{(\w+)\}|\$(\w+)", lambda found: environment.get(found[1] or found[2], found[0]), address
    )
