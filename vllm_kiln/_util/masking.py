"""Keep secrets out of everything that the tool prints or stores. The plugin's `secret_names` says what one is."""

import json
import re
from collections.abc import Iterable, Mapping
from urllib.parse import unquote, urlsplit

from vllm_kiln._util.plugin import secret_finding, secret_logins, secret_names

MASK = secret_finding.MASK
HOW_TO_WRITE = (
    "Write it as https://USER:PASSWORD@HOST/PATH, and percent-encode the password: "
    "/ is %2F, # is %23, ? is %3F, @ is %40, [ is %5B, ] is %5D, \\ is %5C and a space is %20."
)
# Masking a shorter word everywhere would garble ordinary text, and so give the word away.
_SHORTEST_MASKED = 6
_PLAIN_HOST = r"(?:localhost|\d+\.\d+\.\d+\.\d+|\[[\da-fA-F:.]+\]|[\w.-]{1,253}\.[A-Za-z]{2,63})"
_HOST_AFTER_LOGIN = re.compile(rf"@(?:{_PLAIN_HOST}|[\w.-]{{1,253}}(?=:\d))(:\d+)?(?![\w.:-])(/?)")
_LOGIN = re.compile(r"(?!mailto:|\d+:)[\w.+%@-]+:(?:[^/]+@(?!sha\d+:)[\w\[]|(?P<has_slash>.+))")
_WORD = re.compile(r"""[^\s"']+""")

_NAME_AND_VALUE = re.compile(r"""(?<![\w-])([\w-]+)(?=[\s"':=]+([^\s"']{1,8192}))""")
# All runs in a process share these two sets.
_secrets: set[str] = set()
_public: set[str] = set()


def is_secret(name: str, value: str) -> bool:
    """Whether a variable, flag or key of that name is a secret, or has one inside its value."""
    return any(secret_finding.secrets_in_variable(name, value))


def may_name_secret(name: str) -> bool:
    return secret_names.kind_of(name) is not secret_names.Kind.ORDINARY


def remember_secret(secret: str) -> None:
    if len(secret) >= _SHORTEST_MASKED:
        _secrets.add(secret)
        _secrets.add(json.dumps(secret)[1:-1])


def remember_as_public(value: str) -> None:
    """For a value that a device stores in its image, because `not_secret` lists its name."""
    _public.add(value)


def remember_password_in(address: str) -> None:
    """Mask the address's password from now on. Text that is no address raises ValueError."""
    _remember_passwords(address)
    _remember_all(secret_finding.secrets_in_text(address))
    parts = urlsplit(address if "://" in address else f"//{address}")
    secret = parts.password or parts.username or ""
    remember_secret(secret)
    remember_secret(unquote(secret))


def remember_secret_file(text: str) -> None:
    """The whole text, and each named secret in it. Its format is not known, so any word may be a name."""
    remember_secret(text.strip())
    for word in text.split():
        _remember_passwords(word)
    for name, value in _NAME_AND_VALUE.findall(text):
        if secret_names.is_secret(name, value):
            remember_secret(value)


def remember_environment_secrets(environment: Mapping[str, str]) -> None:
    for name, value in environment.items():
        _remember_all(secret_finding.secrets_in_variable(name, value))


def redact(text: str) -> str:
    text = secret_finding.mask_text(text, _public)
    for secret in sorted(_secrets - _public, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text


def redact_arguments(arguments: list[str]) -> list[str]:
    """Mask the secrets in flags, in their JSON values and in URLs, here and from now on."""
    for word in re.split(r'\s|"[:,]', " ".join(arguments)):  # The strings of a JSON value count apart.
        _remember_passwords(word)
    _remember_all(secret_finding.secrets_in_arguments(arguments))
    return [redact(word) for word in secret_finding.mask_arguments(arguments, _public)]


def _remember_all(secrets: Iterable[secret_finding.Secret]) -> None:
    for secret in secrets:
        remember_secret(secret.value)
        remember_secret(unquote(secret.value))


def _remember_passwords(word: str) -> None:
    for start, end in secret_logins.login_spans(word):
        password = word[start:end].partition(":")[2]
        remember_secret(password)
        remember_secret(unquote(password))
        # A URL parser takes what is before an unescaped `/` for the port, and quotes that in its error.
        remember_secret(re.split(r"[/?#]", password)[0])


def origin_of(address: str) -> tuple[str, str | None, int]:
    """A login goes only to the origin that it was given for."""
    parts = urlsplit(address)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def is_misread(address: str) -> bool:
    """Whether a parser would fail on it, or would end the login too soon, as in user:pass/word@host."""
    location = address.split("://", 1)[-1]
    authority = re.split(r"[/?#\\]", location, maxsplit=1)[0]
    try:
        urlsplit(f"//{location}")
        parts = urlsplit(f"//{authority}")
        _ = parts.port  # This raises if the port is not a number.
    except ValueError:
        return True
    if not authority or re.fullmatch(_PLAIN_HOST, parts.hostname or ""):
        return False  # An @ further on is part of the path, as in feed@Local.
    later = _HOST_AFTER_LOGIN.search(location, len(authority))
    if later is None:
        return False
    return ":" in authority or any(later.groups())


def contains_password(text: str) -> bool:
    """Whether the text certainly contains a login.

    Callers refuse such a value, so doubtful text like `12:30@home` does not count, although `redact` masks it.
    """
    return any(_has_login(word) for word in _WORD.findall(text) if "@" in word)


def _has_login(word: str) -> bool:
    before, *locations = word.split("://")
    if not locations:
        return _starts_with_login(word) or _starts_with_login(word.partition("=")[2])
    for location in locations:
        login, at, _ = location.partition("/")[0].rpartition("@")
        is_account = before.endswith("ssh") and ":" not in login
        if at and not is_account:
            return True
        if "@" in location and is_misread(f"://{location}"):
            return True
    return False


def _starts_with_login(text: str) -> bool:
    login = _LOGIN.match(text)
    if login is None:
        return False
    return not login["has_slash"] or _HOST_AFTER_LOGIN.search(login["has_slash"]) is not None
