"""Read, remove or set the user name and password in an address."""

from urllib.parse import quote, unquote_to_bytes, urlsplit


def login_in(address: str) -> tuple[bytes, bytes] | None:
    parts = urlsplit(address)
    if not (parts.username or parts.password):
        return None
    return unquote_to_bytes(parts.username or ""), unquote_to_bytes(parts.password or "")


def without_login(address: str) -> str:
    """Also without a final slash, so that two spellings of an address compare equal."""
    parts = urlsplit(address)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl().rstrip("/")


def with_login(address: str, user: str, password: str) -> str:
    login = ":".join(quote(part, safe="", errors="surrogateescape") for part in (user, password))
    return without_login(address).replace("://", f"://{login}@", 1)
