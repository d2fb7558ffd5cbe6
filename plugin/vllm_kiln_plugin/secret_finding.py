"""Find and mask the named secrets in text and in a command's arguments."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from . import serve_flags
from .secret_logins import mask_logins
from .secret_names import Kind, is_secret, kind_of

MASK = "****"
# `name=`, `"name":` as JSON and Python write it, or `Name: ` as in a header.
_NAME = re.compile(r"""(?<![\w.-])(?P<name>[\w.-]{1,200})(?P<sign>\\*["'] ?: *|=(?!=)| += +|: *)""")
_HEADER = re.compile(r"(proxy-)?authorization|cookie|api-key|private-token|x-[\w-]+", re.IGNORECASE)
_SCHEME = r"(?:(?i:bearer|basic|token)(?: +|%20))?"
_QUOTED = re.compile(
    r"""(?P<quote>["'])(?P<value>(?:\\.|(?!(?P=quote))[^\\\n]){0,8192})(?P=quote)""",
)
_QUOTED_IN_A_STRING = re.compile(r'\\+"(?P<value>[^"\n]{0,8192}?)\\+"')
_NUMBER = re.compile(r"(?P<value>\d+)")
_PARAMETER = re.compile(r"""(?P<value>[^\s"'&#\\]+)""")
_UNQUOTED = re.compile(rf"""{_SCHEME}(?P<value>[^\s"'`]*[^\s"'`,;)\\])""")
_LIST_GAP = re.compile(r"[\[,]\s*")


@dataclass(frozen=True)
class Secret:
    name: str
    value: str = field(repr=False)
    start: int = 0
    """Where the value is, if it was found in a text."""


def secrets_in_text(text: str) -> Iterator[Secret]:
    done = 0
    for named in _NAME.finditer(text):
        name = named["name"]
        if named.start() < done or kind_of(name) is Kind.ORDINARY:
            continue
        for found in _values_after(named):
            if is_secret(name, found["value"]):
                done = found.end()
                yield Secret(name, found["value"], found.start("value"))


def _values_after(named: re.Match[str]) -> Iterator[re.Match[str]]:
    text = named.string
    sign = named["sign"]
    if sign.startswith(":") and not _HEADER.fullmatch(named["name"]):
        return  # In a sentence, anything can follow a colon.
    patterns = [_QUOTED, _QUOTED_IN_A_STRING]
    if sign == "=" and text[named.start() - 1 : named.start()] in ("?", "&"):
        patterns.append(_PARAMETER)
    elif sign == "=" or sign.startswith(":"):
        patterns.append(_UNQUOTED)
    else:
        patterns.append(_NUMBER)

    position = named.end()
    is_list = text.startswith(('["', "['", '[\\"', "[ ", "[\n"), position)
    while True:
        if is_list:
            gap = _LIST_GAP.match(text, position)
            if not gap:
                return
            position = gap.end()
        found = _first_match(patterns, text, position)
        if not found:
            return
        yield found
        if not is_list:
            return
        position = found.end()


def _first_match(patterns: list[re.Pattern[str]], text: str, position: int) -> re.Match[str] | None:
    for pattern in patterns:
        if found := pattern.match(text, position):
            return found
    return None


def secrets_in_arguments(arguments: Sequence[str]) -> Iterator[Secret]:
    for option in serve_flags.split(arguments).options:
        for value in _secret_values(option):
            yield Secret(option.flag, value)
    for argument in arguments:
        yield from secrets_in_text(argument)


def secrets_in_variable(name: str, value: str) -> Iterator[Secret]:
    """A variable with an ordinary name may contain flags, headers, JSON or a URL."""
    if is_secret(name, value):
        yield Secret(name, value)
        return
    yield from secrets_in_text(value)
    for option in serve_flags.split(value.split()).options:
        if secrets := _secret_values(option):
            yield Secret(option.flag, secrets[0])


def _secret_values(option: serve_flags.Option) -> list[str]:
    # vLLM accepts any unique prefix of a flag, which `option.name` spells out.
    if option.name in serve_flags.SECRET_VARIABLES:
        return [value for value in option.values if value]
    name = option.keys[-1] if option.keys else option.flag
    return [value for value in option.values if is_secret(name, value)]


def mask_text(text: str, public: Collection[str] = ()) -> str:
    """The values in `public` stay."""
    text = mask_logins(text, MASK)
    pieces = []
    done = 0
    for secret in secrets_in_text(text):
        if secret.value not in public:
            pieces += [text[done : secret.start], MASK]
            done = secret.start + len(secret.value)
    return "".join(pieces) + text[done:]


def mask_arguments(arguments: Sequence[str], public: Collection[str] = ()) -> list[str]:
    command = serve_flags.split(arguments)
    words = list(command.positional)
    for option in command.options:
        has_secret = any(value not in public for value in _secret_values(option))
        words += option.masked(MASK) if has_secret else option.words
    return [mask_text(word, public) for word in words]
