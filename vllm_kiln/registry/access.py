"""Who we are to a registry, and which certificates it may show, by the rules that Docker follows."""

import base64
import json
import os
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from docker import auth
from docker.credentials import StoreError
from docker.errors import DockerException

from vllm_kiln._util.masking import remember_secret
from vllm_kiln.errors import PublishError
from vllm_kiln.site.other_tools import config_home, home
from vllm_kiln.site.site import Site, combined_bundle, is_within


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


def docker_login(registry: str, site: Site) -> Login:
    """Only this registry's credential helper is asked, so another's may be broken."""
    folder = Path(site.environment.get("DOCKER_CONFIG") or home(site.environment) / ".docker")
    try:
        config = auth.load_config(str(folder / "config.json"), credstore_env=site.environment)
        found = config.resolve_authconfig(registry) or {}
    except (DockerException, StoreError, KeyError, ValueError) as error:
        raise PublishError(
            f"Docker's login for {registry} cannot be read: {error}",
            "Correct its credential helper in Docker's config.json, or give --username with --password-stdin.",
        ) from None
    values = {name.lower(): value or "" for name, value in found.items()}
    return Login(values.get("username", ""), values.get("password", ""), values.get("identitytoken", ""))


def _docker_folders(site: Site) -> list[Path]:
    rootless = config_home(site.environment) / "docker"
    return [Path("/etc/docker"), rootless]


def _certificate_files(registry: str, site: Site, pattern: str) -> list[Path]:
    """Podman keeps them as Docker does, in folders of its own."""
    podman = [Path("/etc/containers"), config_home(site.environment) / "containers"]
    files = []
    for settings_folder in (*_docker_folders(site), *podman):
        folder = settings_folder / "certs.d" / registry
        if os.access(folder, os.R_OK):
            files += sorted(folder.glob(pattern))
    return files


def is_loopback(registry: str) -> bool:
    is_named = registry.partition(":")[0] == "localhost"
    return is_named or is_within(registry, "127.0.0.0/8") or is_within(registry, "::1/128")


def may_be_insecure(registry: str, site: Site) -> bool:
    """Whether an unknown certificate, or plain HTTP, will do."""
    listed = list(site.settings.insecure_registries)
    for folder in _docker_folders(site):
        with suppress(OSError, ValueError, AttributeError):
            listed += json.loads((folder / "daemon.json").read_bytes()).get("insecure-registries") or []
    hosts = (str(entry).rpartition("://")[2] for entry in listed)
    return is_loopback(registry) or any(host == registry or is_within(registry, host) for host in hosts)


def ca_bundle(registry: str, site: Site) -> str:
    """Empty where the public authorities are all there is."""
    files = _certificate_files(registry, site, "*.crt")
    bundles = (*site.settings.ca_bundles, *(str(file) for file in files if os.access(file, os.R_OK)))
    return combined_bundle(bundles, site.cache) if bundles else ""


def client_certificate(registry: str, site: Site) -> tuple[str, str] | None:
    """The files of the first certificate that this user can open, and of its key."""
    for certificate in _certificate_files(registry, site, "*.cert"):
        key = certificate.with_suffix(".key")
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(certificate, key, password="")
        except PermissionError:  # The engine's own key is often for root alone.
            site.progress.note(f"warning: {certificate} is not used: you may not read it or its key.")
        except OSError as error:
            raise PublishError(
                f"The client certificate {certificate} cannot be used: {error.strerror or error}.",
                f"Put its key beside it as {key.name}, in PEM form and with no password.",
            ) from None
        else:
            return str(certificate), str(key)
    return None
