"""Find the secrets in a device's settings and in its files. An image would keep them."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from vllm_kiln._util.masking import contains_password, remember_as_public
from vllm_kiln._util.plugin import secret_finding, secret_names
from vllm_kiln._util.user_files import read_text, tomllib
from vllm_kiln.devices.schema import Spec
from vllm_kiln.errors import UsageError

Secret = secret_finding.Secret
LOGIN = "a URL's login"
# The image gets only the names of these packages and files, and nothing of base.secrets and base.contexts.
_NOT_STORED: dict[str, Any] = {
    "python": {"packages"},
    "base": {"secrets", "contexts"},
    "files": True,
    "not_secret": True,
}
# A sentence may mention a flag such as --api-key.
_PROSE = ("description", "obtain", "prompt", "content")
_SETTINGS_FILE = re.compile(
    r"\.env(\..*)?|.*\.(env|ini|cfg|conf|properties)|\.(npmrc|pypirc|git-credentials)"
)
_SAMPLE_FILE = re.compile(r".*\.(example|sample|template)")
_SETTING = re.compile(r"^[ \t]*(?:export +)?([\w.-]+) *[=:] *(.*)$", re.MULTILINE)
_NETRC_PASSWORD = re.compile(r"\b(password)\s+(\S+)")


def stored_secrets(spec: Spec, allowed: Sequence[str]) -> Iterator[str]:
    """One problem for each secret that a single device file would put in the image."""
    settings = spec.model_dump(mode="json", exclude_unset=True, exclude=_NOT_STORED)
    for key, secrets in _secrets_by_key(settings, ""):
        for name in names_of(secrets, allowed):
            remedy = _remedy_for(key, name)
            yield f"{key}: the value of {name} would be stored in the image. {remedy}{how_to_allow(name)}"
    for script in filter(None, (spec.template, *spec.serve.start_scripts)):
        for name in names_of(secrets_in_script(Path(script)), allowed):
            yield f"{script} contains {name}, which would be stored in the image. Remove it.{how_to_allow(name)}"


def _remedy_for(key: str, name: str) -> str:
    if key.startswith("vllm.source"):
        return "Put the login in ~/.netrc."
    if key.startswith("base.build_args"):
        return "Use base.secrets."
    if key == f"env.{name}":
        return f"Pass it at run time: docker run -e {name}."
    return "Pass it at run time."


def how_to_allow(name: str) -> str:
    if name == LOGIN:
        return ""
    return f' If it is no secret, write not_secret = ["{name}"] above the device file\'s first table.'


def names_of(secrets: Iterable[Secret], allowed: Sequence[str]) -> list[str]:
    """The names of the secrets that the user has not allowed. The values of the others are no longer masked."""
    names = []
    for secret in secrets:
        if any(secret_names.is_same_name(secret.name, name) for name in allowed):
            remember_as_public(secret.value)
        elif secret.name not in names:
            names.append(secret.name)
    return names


def _secrets_by_key(value: Any, key: str, name: str = "") -> Iterator[tuple[str, Iterable[Secret]]]:
    if isinstance(value, dict):
        for inner_name, inner in value.items():
            yield from _secrets_by_key(inner, f"{key}.{inner_name}".lstrip("."), str(inner_name))
    elif isinstance(value, list) and name.endswith("args"):
        yield key, secret_finding.secrets_in_arguments([str(word) for word in value])
    elif isinstance(value, list):
        for item in value:
            yield from _secrets_by_key(item, key, name)
    elif name in _PROSE:
        yield key, secret_finding.secrets_in_text(str(value))
    else:
        yield key, secret_finding.secrets_in_variable(name, str(value))
        if ".request." in key and "://" in str(value):  # Every other key's own type refuses a login.
            yield key, _logins_in(str(value))


def secrets_in_script(file: Path) -> Iterator[Secret]:
    text = _text_of(file)
    yield from secret_finding.secrets_in_text(text)
    yield from _logins_in(text)


def secrets_in_config(file: Path) -> Iterator[Secret]:
    """Only formats that have names and values are read. Code and data can contain any text."""
    if _SAMPLE_FILE.fullmatch(file.name):
        return
    if file.name in (".netrc", "netrc"):
        yield from (Secret(*found) for found in _NETRC_PASSWORD.findall(_text_of(file)))
    elif _SETTINGS_FILE.fullmatch(file.name):
        text = _text_of(file)
        yield from _logins_in(text)
        for name, value in _SETTING.findall(text):
            yield from secret_finding.secrets_in_variable(name, value.partition(" #")[0].strip("\"' "))
    elif file.suffix in (".json", ".yaml", ".yml", ".toml"):
        text = _text_of(file)
        yield from _logins_in(text)
        for _, secrets in _secrets_by_key(_parsed(text, file.suffix), ""):
            yield from secrets


def _parsed(text: str, suffix: str) -> Any:
    import yaml  # It is slow to import.

    try:
        if suffix == ".json":
            # A tokenizer's vocabulary maps words such as "password" to numbers.
            return json.loads(text, parse_int=lambda _: 0)
        if suffix == ".toml":
            return tomllib.loads(text)
        # Following aliases can take very long, or never end, so such a file is read line by line.
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(text)):
            return dict(_SETTING.findall(text))
        return list(yaml.safe_load_all(text))
    except (ValueError, RecursionError, yaml.YAMLError):
        return text


def _logins_in(text: str) -> Iterator[Secret]:
    for url in re.findall(r"""(?<![\w+])[\w+]+://[^\s"']+""", text):
        login = url.partition("://")[2].rpartition("@")[0]
        is_variable = "$" in login or "{" in login
        if contains_password(url) and not is_variable:
            yield Secret(LOGIN, login)


def _text_of(file: Path) -> str:
    """Nothing, for a file that is too large to be settings, or is not text."""
    try:
        return read_text(file)
    except UsageError:
        return ""
