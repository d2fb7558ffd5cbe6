"""Tell where an address holds a password, including one that a URL parser would take for a host or path."""

from __future__ import annotations

import re
from urllib.parse import urlsplit

HOW_TO_WRITE = (
    "Write it as https://USER:PASSWORD@HOST/PATH, and percent-encode the password: "
    "/ is %2F, # is %23, ? is %3F, @ is %40, [ is %5B, ] is %5D, \\ is %5C and a space is %20."
)
_HOST = r"(?:localhost|\d+\.\d+\.\d+\.\d+|\[[\da-fA-F:.]+\]|[\w.-]{1,253}\.[A-Za-z]{2,63})"
_HOST_AFTER_LOGIN = re.compile(rf"@(?:{_HOST}|[\w.-]{{1,253}}(?=:\d))(:\d+)?(?![\w.:-])(/?)")
_LOGIN = re.compile(r"(?!mailto:|\d+:)[\w.+%@-]+:(?:[^/]+@(?!sha\d+:)[\w\[]|(?P<has_slash>.+))")
_WORD = re.compile(r"""[^\s"']+""")


def is_misread(address: str) -> bool:
    """Whether a parser would fail on it, or would end the login too soon, as in user:pass/word@host."""
    location = address.split("://", 1)[-1]
    authority = re.split(r"[/?#\\]", location, maxsplit=1)[0]
    try:
        urlsplit(f"//{location}")
        parts = urlsplit(f"//{authority}")
        _ = parts.port
    except ValueError:
        return True
    if not authority or re.fullmatch(_HOST, parts.hostname or ""):
        return False  # An @ further on is part of the path, as in feed@Local.
    later = _HOST_AFTER_LOGIN.search(location, len(authority))
    return later is not None and (":" in authority or any(later.groups()))


def holds_password(text: str) -> bool:
    return any(_has_login(word) for word in _WORD.findall(text) if "@" in word)


def _has_login(word: str) -> bool:
    before, *locations = word.split("://")
    for location in locations:
        login, at, _ = location.partition("/")[0].rpartition("@")
        is_account = before.endswith("ssh") and ":" not in login
        if (at and not is_account) or ("@" in location and is_misread(f"://{location}")):
            return True
    # With no scheme: at the start, or as the value in name=value.
    starts = () if locations else (before, before.partition("=")[2])
    return any(
        login and (not login["has_slash"] or _HOST_AFTER_LOGIN.search(login["has_slash"]))
        for login in map(_LOGIN.match, starts)
    )
