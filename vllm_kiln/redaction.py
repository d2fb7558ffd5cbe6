"""Keep passwords and tokens out of everything that the tool prints or stores."""

from __future__ import annotations

import os
import re
from urllib.parse import unquote, urlsplit

MASK = "****"
SECRET_NAME = re.compile(r"(^|[_-])(TOKEN|PASSWORD|PASSWD|SECRET|API[_-]KEY|ACCESS[_-]KEY)$", re.IGNORECASE)
CREDENTIALS_IN_ADDRESS = re.compile(r"(?<=://)[^/\s]+(?=@)")
# Masking a shorter word everywhere would garble ordinary text, and so give the word away.
_SHORTEST_MASKED = 6

_secrets: set[str] = set()


def remember_secret(secret: str) -> None:
    if len(secret) >= _SHORTEST_MASKED and not secret.isdigit():
        _secrets.add(secret)


def remember_password_in(address: str) -> None:
    parts = urlsplit(address if "://" in address else f"//{address}")
    secret = parts.password or parts.username or ""
    remember_secret(secret)
    remember_secret(unquote(secret))


def remember_environment_secrets() -> None:
    for name, value in os.environ.items():
        if SECRET_NAME.search(name):
            remember_secret(value)


def redact(text: str) -> str:
    text = CREDENTIALS_IN_ADDRESS.sub(MASK, text)
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, MASK)
    return text


def redact_arguments(arguments: list[str]) -> list[str]:
    """Mask the values of flags such as `--api-key`, here and from now on."""
    masked, hiding = [], False
    for argument in arguments:
        if argument.startswith("-"):
            flag, equals, value = argument.partition("=")
            hiding = SECRET_NAME.search(flag) is not None
            if hiding and equals:
                remember_secret(value)
                argument = f"{flag}={MASK}"
        elif hiding:
            remember_secret(argument)
            argument = MASK
        masked.append(redact(argument))
    return masked
