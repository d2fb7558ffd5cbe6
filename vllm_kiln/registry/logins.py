"""Who we are to a registry: a password that was given, or whatever `docker login` keeps."""

from __future__ import annotations

import base64
from dataclasses import dataclass, field

from docker import auth
from docker.credentials import StoreError
from docker.errors import DockerException

from vllm_kiln.errors import PublishError
from vllm_kiln.redaction import remember_secret


@dataclass(frozen=True)
class Login:
    username: str = ""
    password: str = field(default="", repr=False)
    identity_token: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        for secret in (self.password, self.identity_token, self.basic.removeprefix("Basic ")):
            remember_secret(secret)

    @property
    def basic(self) -> str:
        pair = f"{self.username}:{self.password}".encode()
        return f"Basic {base64.b64encode(pair).decode()}" if self.password else ""

    @property
    def for_engine(self) -> dict[str, str]:
        values = {"username": self.username, "password": self.password, "identitytoken": self.identity_token}
        return {name: value for name, value in values.items() if value}


def docker_login(registry: str) -> Login:
    """Only this registry's credential helper is asked, so another's may be broken."""
    try:
        found = auth.load_config().resolve_authconfig(registry) or {}
    except (DockerException, StoreError, KeyError, ValueError) as error:
        raise PublishError(
            f"Docker's login for {registry} cannot be read: {error}",
            "Mend its credential helper in Docker's config.json, or give --username with --password-stdin.",
        ) from None
    values = {name.lower(): value or "" for name, value in found.items()}
    return Login(values.get("username", ""), values.get("password", ""), values.get("identitytoken", ""))
