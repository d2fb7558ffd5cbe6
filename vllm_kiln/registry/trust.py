"""Which certificates a registry may show, by the rules that the Docker engine follows."""

from __future__ import annotations

import ipaddress
import json
import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from vllm_kiln.site.other_tools import config_home
from vllm_kiln.site.settings import Site, combined_bundle


def _docker_folders() -> list[Path]:
    return [Path("/etc/docker"), config_home(os.environ) / "docker"]  # The second is a rootless engine's.


def _is_within(registry: str, network: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(urlsplit(f"//{registry}").hostname or "") in ipaddress.ip_network(network)
    return False


def is_loopback(registry: str) -> bool:
    is_named = registry.partition(":")[0] == "localhost"
    return is_named or _is_within(registry, "127.0.0.0/8") or _is_within(registry, "::1/128")


def may_be_insecure(registry: str, site: Site) -> bool:
    """Whether an unknown certificate, or plain HTTP, will do."""
    listed = list(site.insecure_registries)
    for folder in _docker_folders():
        with suppress(OSError, ValueError, AttributeError):
            listed += json.loads((folder / "daemon.json").read_bytes()).get("insecure-registries") or []
    hosts = (str(entry).rpartition("://")[2] for entry in listed)
    return is_loopback(registry) or any(host == registry or _is_within(registry, host) for host in hosts)


def ca_bundle(registry: str, site: Site) -> str:
    """Empty where the public authorities are all there is."""
    files = (file for folder in _docker_folders() for file in (folder / "certs.d" / registry).glob("*.crt"))
    bundles = (*site.ca_bundles, *(str(file) for file in sorted(files) if os.access(file, os.R_OK)))
    return str(combined_bundle(bundles)) if bundles else ""
