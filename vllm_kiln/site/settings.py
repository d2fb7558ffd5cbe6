"""The site's settings: what pip, uv and conda are told, beneath `kiln.toml`."""

from __future__ import annotations

import os
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_kiln import redaction
from vllm_kiln.errors import UsageError
from vllm_kiln.files import value_sha256, write_atomically
from vllm_kiln.paths import cache_folder
from vllm_kiln.site import kiln_toml, other_tools

_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT", "GIT_SSL_CAINFO")
_CERTIFICATE = re.compile(r"-----BEGIN [A-Z ]*CERTIFICATE-----[^-]+-----END [A-Z ]*CERTIFICATE-----")
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")


@dataclass(frozen=True)
class Site:
    """An empty value means the default of whichever library does the download."""

    python_index: str = ""
    extra_python_indexes: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    no_index: bool = False
    insecure_hosts: tuple[str, ...] = ()
    conda_channel: str = ""
    apt_mirror: str = ""
    dnf_mirror: str = ""
    huggingface: str = ""
    ca_bundles: tuple[str, ...] = ()
    proxy: str = ""
    no_proxy: str = ""
    registries: Mapping[str, str] = field(default_factory=dict)
    insecure_registries: tuple[str, ...] = ()
    build_network: str = "default"
    may_pull: bool = True

    def pull_reference(self, reference: str) -> str:
        """Apply the longest registry rewrite that matches whole path segments."""
        first, slash, _ = reference.partition("/")
        if not slash:
            full = f"docker.io/library/{reference}"
        else:
            full = (
                reference
                if "." in first or ":" in first or first == "localhost"
                else f"docker.io/{reference}"
            )
        for prefix in sorted(self.registries, key=len, reverse=True):
            if full.startswith(f"{prefix.rstrip('/')}/"):
                return self.registries[prefix].rstrip("/") + full[len(prefix.rstrip("/")) :]
        return reference

    def original_reference(self, reference: str) -> str:
        """Undo `pull_reference`, so that no label names the site's mirror."""
        for prefix, mirror in self.registries.items():
            if reference.startswith(f"{mirror.rstrip('/')}/"):
                return prefix.rstrip("/") + reference[len(mirror.rstrip("/")) :]
        return reference


def load_site(environment: Mapping[str, str], folder: Path) -> Site:
    values: dict[str, Any] = {}
    bundles = [environment[name] for name in _CA_VARIABLES if os.path.isfile(environment.get(name, ""))]
    for found in (*other_tools.settings(environment, folder), kiln_toml.settings(environment, folder)):
        bundles += found.pop("ca_bundles", ())
        values.update(found)
    pull = environment.get("KILN_PULL", "").lower() or "missing"
    if pull not in ("missing", "never"):
        raise UsageError(f"KILN_PULL is {pull!r}.", "Set it to `never`, or to `missing` (the default).")
    site = Site(**values, ca_bundles=tuple(dict.fromkeys(bundles)), may_pull=pull != "never")
    addresses = (site.python_index, *site.extra_python_indexes, *site.find_links, site.conda_channel)
    addresses += (site.apt_mirror, site.dnf_mirror, site.huggingface, site.proxy)
    for address in (*addresses, *(environment.get(name, "") for name in _PROXY_VARIABLES)):
        try:
            redaction.remember_password_in(address)
        except ValueError as error:
            raise UsageError(f"{redaction.redact(address)} is not a valid address: {error}.") from None
    return site


def activate_site() -> Site:
    """Load the settings, and put the CA bundle and proxy where every HTTP client and child looks."""
    redaction.remember_environment_secrets()
    site = load_site(os.environ, Path.cwd())
    if site.ca_bundles:
        os.environ.update(dict.fromkeys(_CA_VARIABLES, str(combined_bundle(site.ca_bundles))))
    if site.proxy:
        os.environ.update(dict.fromkeys(_PROXY_VARIABLES, site.proxy))
    if site.no_proxy:
        os.environ.update(no_proxy=site.no_proxy, NO_PROXY=site.no_proxy)
    if site.huggingface:
        os.environ["HF_ENDPOINT"] = site.huggingface
    return site


def combined_bundle(bundles: tuple[str, ...]) -> Path:
    """A private CA adds to the public ones: only some hosts are behind it."""
    texts = []
    for bundle in bundles:
        text = Path(bundle).read_text(encoding="utf-8", errors="replace") if os.path.isfile(bundle) else ""
        if "BEGIN CERTIFICATE" not in text:
            raise UsageError(
                f"The CA bundle {bundle} is missing or holds no PEM certificate.",
                "Correct `ca_bundle` in kiln.toml, or pip's `cert` setting.",
            )
        texts.append(text)
    system = Path(ssl.get_default_verify_paths().openssl_cafile)
    for public in (system, Path("/etc/ssl/certs/ca-certificates.crt"), Path("/etc/pki/tls/cert.pem")):
        if public.is_file():
            texts.append(public.read_text(encoding="utf-8", errors="replace"))
            break
    # The bundles overlap, and BuildKit takes no secret above 500 KB.
    certificates = dict.fromkeys(_CERTIFICATE.findall("\n".join(texts)))
    combined = "".join(f"{certificate}\n" for certificate in certificates)
    path = cache_folder("certificates") / f"{value_sha256(combined)[:16]}.pem"
    if not path.exists():
        write_atomically(path, combined)
    return path
