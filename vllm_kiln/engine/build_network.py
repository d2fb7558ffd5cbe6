"""What a layer that uses the network is told about the site."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

from vllm_kiln.site.settings import Site

NO_ROUTE = re.compile(
    r"Temporary failure (resolving|in name resolution)|Could(n't| not) (resolve|connect)|Network is unreachable"
    r"|No route to host|Unable to connect to|Connection timed out|Timeout was reached"
)
# Docker passes these to RUN undeclared, and keeps them out of the image and its history.
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


def proxy_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in _PROXY_VARIABLES if os.environ.get(name)}


def package_manager_settings(site: Site) -> bytes:
    """For in_image/install_system.py. The addresses may hold passwords."""
    authorities = Path(os.environ["SSL_CERT_FILE"]).read_text(encoding="utf-8") if site.ca_bundles else ""
    return json.dumps({"apt": site.apt_mirror, "dnf": site.dnf_mirror, "ca": authorities}).encode()


def network_remedy(network: str) -> str:
    mirrors = "Check `proxy`, mirrors.apt and mirrors.dnf in kiln.toml (docs/site-settings.md)."
    if network == "host":
        return f'It already ran with build_network = "host". {mirrors}'
    return (
        f'If containers have no route out on this host, set build_network = "host" in kiln.toml.\n{mirrors}'
    )
