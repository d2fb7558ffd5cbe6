"""Sign and verify digests with cosign."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from vllm_kiln.errors import PublishError, UnavailableError, UsageError, last_lines
from vllm_kiln.processes import run_captured
from vllm_kiln.registry.repository import Repository

# A signature made with a key tells no public log about a private image.
_NO_LOG = ("--use-signing-config=false", "--tlog-upload=false")


@dataclass(frozen=True)
class Signer:
    """With no key, the CI job's own identity signs, and Sigstore's public log records that."""

    key: str = ""

    def __post_init__(self) -> None:
        _check(self.key)
        if self.key and (result := run_captured(["cosign", "public-key", f"--key={self.key}"]))[0]:
            raise UsageError(
                f"cosign cannot open the signing key:\n{last_lines(result[1], 2)}",
                "Give the private key, and its password in COSIGN_PASSWORD.",
            )

    def sign(self, repository: Repository, digests: Iterable[str]) -> None:
        options = [f"--key={self.key}", *_NO_LOG] if self.key else []
        exit_code, output = _cosign(["sign", "--yes", *options], repository, list(digests))
        if exit_code:
            raise PublishError(
                f"cosign could not sign:\n{last_lines(output, 4)}", "Mend that, and run this again."
            )


@dataclass(frozen=True)
class Verifier:
    key: str = ""
    identity: str = ""
    issuer: str = ""

    def __post_init__(self) -> None:
        _check(self.key)

    def accepts(self, repository: Repository, digest: str) -> bool:
        return self._verify(repository, digest)[0] == 0

    def require(self, repository: Repository, digest: str) -> None:
        exit_code, output = self._verify(repository, digest)
        if exit_code:
            raise PublishError(
                f"{repository.name}@{digest} is not signed by {self.identity or 'that key'}:\n{last_lines(output, 2)}",
                "Check the key or identity. If it is right, do not use this image.",
            )

    def _verify(self, repository: Repository, digest: str) -> tuple[int, str]:
        by_key = [f"--key={self.key}", "--insecure-ignore-tlog"]
        by_identity = [f"--certificate-identity={self.identity}", f"--certificate-oidc-issuer={self.issuer}"]
        return _cosign(["verify", *(by_key if self.key else by_identity)], repository, [digest])


def _check(key: str) -> None:
    if not shutil.which("cosign"):
        raise UnavailableError("Signatures need cosign 3, which is not on PATH.", "Install it from Sigstore.")
    # Not repeated in the message: a key's own text is the likeliest mistake.
    if key and "://" not in key and not key.startswith("pkcs11:") and not os.path.isfile(key):
        raise UsageError(
            "The key that was given is no file.", "Give a file, env://VARIABLE or a KMS address."
        )


def _cosign(words: Sequence[str], repository: Repository, digests: Sequence[str]) -> tuple[int, str]:
    transport, environment = repository.transport, dict(os.environ)
    if transport.login.password:  # As variables, which `ps` does not show.
        environment["COSIGN_REGISTRY_USERNAME"] = transport.login.username
        environment["COSIGN_REGISTRY_PASSWORD"] = transport.login.password
    if transport.ca_bundle:
        environment["SSL_CERT_FILE"] = transport.ca_bundle
    options = ["--allow-insecure-registry"] if transport.may_be_insecure else []
    options += ["--allow-http-registry"] if transport.origin.startswith("http://") else []
    references = [f"{repository.name}@{digest}" for digest in digests]
    return run_captured(["cosign", *words, *options, *references], environment=environment)
