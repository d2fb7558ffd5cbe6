"""The site's settings: what pip, uv and conda are told, beneath `kiln.toml`."""

from __future__ import annotations

import os
import re
import ssl
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_kiln import redaction
from vllm_kiln.errors import UsageError
from vllm_kiln.files import value_sha256, write_atomically
from vllm_kiln.paths import cache_folder
from vllm_kiln.site import addresses, kiln_toml, other_tools

_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT", "GIT_SSL_CAINFO")
_CERTIFICATE = re.compile(r"-----BEGIN [A-Z ]*CERTIFICATE-----[^-]+-----END [A-Z ]*CERTIFICATE-----")
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
# Field of Site -> what it is called in a message.
_ADDRESSES = {
    "python_index": "the Python index",
    "extra_python_indexes": "an extra Python index",
    "find_links": "a find-links page",
    "conda_channel": "the conda mirror",
    "apt_mirror": "the apt mirror",
    "dnf_mirror": "the dnf mirror",
    "huggingface": "the Hugging Face mirror",
    "proxy": "the proxy",
}
# Libraries read these by themselves, unless the field replaces them.
_ADDRESS_VARIABLES = {
    **dict.fromkeys((*_PROXY_VARIABLES, "all_proxy", "ALL_PROXY"), "proxy"),
    "HF_ENDPOINT": "huggingface",
}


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


def _sources(environment: Mapping[str, str], folder: Path, with_conda: bool) -> Iterator[other_tools.Source]:
    if with_conda:
        from vllm_kiln.site import conda_settings

        yield from conda_settings.settings(environment)
    yield from other_tools.settings(environment, folder)
    yield from kiln_toml.settings(environment, folder)


def load_site(environment: Mapping[str, str], folder: Path, *, with_conda: bool = True) -> Site:
    """conda's settings need the YAML library, which the bootstrap has yet to install."""
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    bundles = [environment[name] for name in _CA_VARIABLES if os.path.isfile(environment.get(name, ""))]
    for origin, found in _sources(environment, folder, with_conda):
        bundles += found.pop("ca_bundles", ())
        values.update(found)
        origins.update(dict.fromkeys(found, origin))
    pull = environment.get("KILN_PULL", "").lower() or "missing"
    if pull not in ("missing", "never"):
        raise UsageError(f"KILN_PULL is {pull!r}.", "Set it to `never`, or to `missing` (the default).")
    for name, subject in _ADDRESSES.items():
        value = values.get(name, ())
        for address in [value] if isinstance(value, str) else value:
            _check_address(address, origins[name], subject)
    for variable, name in _ADDRESS_VARIABLES.items():
        if not values.get(name):
            _check_address(environment.get(variable, ""), variable, _ADDRESSES[name])
    if any(map(addresses.holds_password, values.get("registries", {}).values())):
        raise UsageError(
            f"{origins['registries']}: registries: a rewrite holds a password.", "Use `docker login`."
        )
    return Site(**values, ca_bundles=tuple(dict.fromkeys(bundles)), may_pull=pull != "never")


def _check_address(address: str, origin: str, subject: str) -> None:
    """The message never shows the address: where it cannot be parsed, its password cannot be found for certain."""
    if addresses.is_misread(address):
        raise UsageError(f"{origin}: the address of {subject} is not valid.", addresses.HOW_TO_WRITE)
    redaction.remember_password_in(address)


def activate_site(*, with_conda: bool = True) -> Site:
    """Load the settings, and put the CA bundle and proxy where every HTTP client and child looks."""
    redaction.remember_environment_secrets()
    site = load_site(os.environ, Path.cwd(), with_conda=with_conda)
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
