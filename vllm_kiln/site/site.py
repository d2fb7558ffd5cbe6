"""A run's surroundings: the local settings, the environment, the cache, and where progress is reported.

They are passed as one value and are never global, so that two runs can share a process.
"""

import ipaddress
import json
import os
import pickle
import re
import ssl
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar, cast
from urllib.parse import urlsplit

from vllm_kiln._util.cache import Cache, find_cache
from vllm_kiln._util.files import value_sha256, write_atomically
from vllm_kiln._util.masking import remember_environment_secrets
from vllm_kiln._util.processes import run_captured
from vllm_kiln._util.progress import Event, Progress
from vllm_kiln.errors import KilnError, UnavailableError, UsageError
from vllm_kiln.site.settings import CA_VARIABLES, NO_PROXY_VARIABLES, PROXY_VARIABLES, Settings, load_settings

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
XET_SWITCH = "HF_HUB_DISABLE_XET"
"""With Xet, Hugging Face's client takes large files from servers of its own, past any mirror."""
_CERTIFICATE = re.compile(r"-----BEGIN [A-Z ]*CERTIFICATE-----[^-]+-----END [A-Z ]*CERTIFICATE-----")
_CHILD = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import answer_parent; answer_parent()"


@dataclass(frozen=True)
class Site:
    settings: Settings
    environment: Mapping[str, str]
    """For other programs: the user's variables, with the settings' CA bundle, proxy and model mirror."""
    cache: Cache
    progress: Progress

    @property
    def command(self) -> str:
        """How the user runs the tool, for the remedies that name a command."""
        return self.environment.get("KILN_COMMAND", "vllm-kiln")

    @property
    def ca_file(self) -> str:
        return self.environment["SSL_CERT_FILE"] if self.settings.ca_bundles else ""

    def refuse_if_offline(self, wanted: str) -> None:
        if self.settings.offline_archive:
            raise UnavailableError(
                f"{self.settings.offline_archive} does not contain {wanted}, which this build needs.",
                "Run `export --inputs` again with this device as it is now, on a machine that has a network.",
            )

    def proxies_for(self, address: str) -> dict[str, str]:
        """By scheme. As for curl, a variable in lower case outranks one in capitals."""
        import urllib.request  # It is slow to import, and many commands use no network.

        proxies = {}
        for name, value in sorted(self.environment.items()):
            if value and name.lower().endswith("_proxy"):
                proxies[name.lower().removesuffix("_proxy")] = value
        host = urlsplit(address).netloc.rpartition("@")[2]
        if urllib.request.proxy_bypass_environment(host, proxies):  # type: ignore[attr-defined]
            return {}
        if any(is_within(host, network) for network in proxies.get("no", "").split(",")):
            return {}
        return proxies

    def run(self, command: Sequence[str], folder: Path | None = None, /, **variables: str) -> tuple[int, str]:
        return run_captured(command, environment={**self.environment, **variables}, folder=folder)

    def call_in_child(
        self,
        function: Callable[Concatenate["Site", Arguments], Result],
        *arguments: Arguments.args,
        **keywords: Arguments.kwargs,
    ) -> Result:
        """For a library that takes its proxy and CA bundle only from the variables of its process."""
        command = [sys.executable, "-c", _CHILD, *sys.path]
        with subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=self.environment,
        ) as child:
            assert child.stdin is not None
            assert child.stdout is not None
            try:
                with child.stdin:
                    pickle.dump((self.settings, self.cache, function, arguments, keywords), child.stdin)
                answer = pickle.load(child.stdout)
                while isinstance(answer, Event):
                    self.progress.relay(answer)
                    answer = pickle.load(child.stdout)
            except EOFError:
                answer = KilnError(f"A child process ended with exit code {child.wait()}.", "Run this again.")
            finally:
                child.kill()
        if isinstance(answer, Exception):
            raise answer
        return cast(Result, answer)


def answer_parent() -> None:
    """The child's half of `Site.call_in_child`."""
    settings, cache, function, arguments, keywords = pickle.load(sys.stdin.buffer)
    parent = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a library prints must not pass for an answer.

    def send(message: object) -> None:
        os.write(parent, pickle.dumps(message))

    try:
        send(function(Site(settings, os.environ, cache, Progress(send)), *arguments, **keywords))
    except Exception as error:
        send(error if isinstance(error, KilnError | OSError) else RuntimeError(traceback.format_exc()))


def open_site(environment: Mapping[str, str], progress: Progress, *, with_conda: bool = True) -> Site:
    remember_environment_secrets(environment)
    settings = load_settings(environment, Path.cwd(), with_conda=with_conda)
    cache = find_cache(environment)
    variables = dict(environment)
    bundle = combined_bundle(settings.ca_bundles, cache) if settings.ca_bundles else ""
    for names, value in (
        (CA_VARIABLES, bundle),
        (PROXY_VARIABLES, settings.proxy),
        (NO_PROXY_VARIABLES, settings.no_proxy),
        (("HF_ENDPOINT",), settings.huggingface),
    ):
        if value:
            variables.update(dict.fromkeys(names, value))
    if variables.get("HF_ENDPOINT") and not variables.get(XET_SWITCH):
        variables[XET_SWITCH] = "1"
    return Site(settings, variables, cache, progress)


def is_within(host: str, network: str) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(urlsplit(f"//{host}").hostname or "")
        return address in ipaddress.ip_network(network.strip(), strict=False)
    return False


def combined_bundle(bundles: tuple[str, ...], cache: Cache) -> str:
    """A private CA adds to the public ones: only some hosts are behind it."""
    system = ssl.get_default_verify_paths().openssl_cafile
    public = filter(os.path.isfile, (system, "/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/cert.pem"))
    certificates = []
    for bundle in (*bundles, *list(public)[:1]):
        content = Path(bundle).read_bytes() if os.path.isfile(bundle) else b""
        # A bundle's comments may be in any encoding, and are dropped.
        text = "\n".join(content.decode(json.detect_encoding(content), "replace").splitlines())
        if "BEGIN CERTIFICATE" not in text and bundle in bundles:
            raise UsageError(
                f"The CA bundle {bundle} is missing or contains no PEM certificate.",
                "Correct `ca_bundle` in kiln.toml, or pip's `cert` setting.",
            )
        certificates += _CERTIFICATE.findall(text)
    # The bundles overlap, and BuildKit takes no secret above 500 KB.
    combined = "".join(f"{certificate}\n" for certificate in dict.fromkeys(certificates))
    path = cache.folder("certificates") / f"{value_sha256(combined)[:16]}.pem"
    if not path.exists():
        write_atomically(path, combined)
    return str(path)
