"""Find the `user:password` in a URL, even if the password contains an unescaped `/`, `#`, `?`, `@` or `:`."""

from __future__ import annotations

import re
from collections.abc import Iterator

_AFTER_SCHEME = re.compile(r"(?<=://)[^/\s]+(?=@(?!sha\d+:))")
_WORD_WITH_AT = re.compile(r'(?<![^\s"])[^\s"@]*@[^\s"]*')
_USER_AFTER_SCHEME = re.compile(r"^[^/:\[]*:")
_USER = re.compile(r"(?<![\w.+%@-])(?<!\w/)(?!mailto:)[\w.+%@-]+:")
_HOST = re.compile(r"@(?!sha\d+\b)([\w.-]+|\[[\da-fA-F:.]+\])(:\d+)?(/?)")
_CERTAIN_HOST = re.compile(r"localhost|\[.*|\d+\.\d+\.\d+\.\d+|.*\.[A-Za-z]{2,}")


def mask_logins(text: str, mask: str) -> str:
    if "@" not in text:
        return text
    text = _WORD_WITH_AT.sub(lambda found: _masked_word(found[0], mask), text)
    return _AFTER_SCHEME.sub(mask, text)  # A token can stand alone, with no user.


def _masked_word(word: str, mask: str) -> str:
    pieces = []
    done = 0
    for start, end in login_spans(word):
        pieces += [word[done:start], mask]
        done = end
    return "".join(pieces) + word[done:]


def login_spans(word: str) -> Iterator[tuple[int, int]]:
    offset = 0
    for piece in word.split("://"):
        has_scheme = offset > 0
        user = _USER_AFTER_SCHEME.search(piece) if has_scheme else _USER.search(piece)
        if user:
            end = _password_end(piece, user, has_scheme=has_scheme)
            if end:
                yield offset + user.start(), offset + end
        offset += len(piece) + len("://")


def _password_end(piece: str, user: re.Match[str], *, has_scheme: bool) -> int | None:
    """`host:8443/repo@v1` and `user:8443/rest@host.example` differ only in where the host seems to be."""
    hosts = list(_HOST.finditer(piece, user.end()))
    has_port = re.match(r"\d{1,5}/", piece[user.end() :]) is not None
    starts_with_host = has_port and _CERTAIN_HOST.fullmatch(user[0][:-1]) is not None
    for host in reversed(hosts):
        name, port, path = host.groups()
        if port or _CERTAIN_HOST.fullmatch(name) or (path and not starts_with_host):
            return host.start()
    if not hosts or has_port:
        return None
    end = hosts[-1].start()
    if has_scheme or "/" not in piece[user.end() : end]:
        return end
    return None
