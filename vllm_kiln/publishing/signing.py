"""Sign and verify digests with cosign."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from vllm_kiln.errors import PublishError, UnavailableError, UsageError, last_lines
from vllm_kiln.registry.repository import Repository
from vllm_kiln.site.site import Site

# A signature made with a key tells no public log about a private image.
_NO_LOG = ("--use-signing-config=false", "--tlog-upload=false")
_PUBLIC_KEY = "KILN_PUBLIC_KEY"


@dataclass(frozen=True)
class Signer:
    """With no key, the CI job's own identity signs, and Sigstore's public log records that."""

    site: Site
    key: str = ""

    def __post_init__(self) -> None:
        _check_cosign_and_key(self.key, self.site)
        _ = self.verifier  # A key that cannot sign is refused before anything is written.

    @cached_property
    def verifier(self) -> Verifier | None:
        """What checks this signer's own signatures. A CI job's identity is not known before it signs."""
        if not self.key:
            return None
        exit_code, output = self.site.run(["cosign", "public-key", f"--key={self.key}"])
        public_key = re.search(r"-----BEGIN PUBLIC KEY-----[^-]+-----END PUBLIC KEY-----", output)
        if exit_code or not public_key:
            raise UsageError(
                f"cosign cannot open the signing key:\n{last_lines(output, 2)}",
                "Give the private key, and its password in COSIGN_PASSWORD.",
            )
        return Verifier(self.site, f"env://{_PUBLIC_KEY}", public_key=public_key[0])

    def sign(self, repository: Repository, digests: Iterable[str]) -> None:
        options = [f"--key={self.key}", *_NO_LOG] if self.key else []
        exit_code, output = _cosign(["sign", "--yes", *options], repository, list(digests))
        if exit_code:
            raise PublishError(
                f"cosign could not sign:\n{last_lines(output, 4)}", "Correct that, and run this again."
            )


@dataclass(frozen=True)
class Verifier:
    site: Site
    key: str = ""
    identity: str = ""
    issuer: str = ""
    public_key: str = ""

    def __post_init__(self) -> None:
        _check_cosign_and_key(self.key, self.site)

    def objection(self, repository: Repository, digest: str) -> str:
        """Empty if the signature is there."""
        by_key = [f"--key={self.key}", "--insecure-ignore-tlog"]
        by_identity = [f"--certificate-identity={self.identity}", f"--certificate-oidc-issuer={self.issuer}"]
        words = ["verify", *(by_key if self.key else by_identity)]
        exit_code, output = _cosign(words, repository, [digest], **{_PUBLIC_KEY: self.public_key})
        signer = self.identity or ("the signing key" if self.public_key else "that key")
        return f"is not signed by {signer}:\n{last_lines(output, 2)}" if exit_code else ""


@dataclass(frozen=True)
class Trust:
    """Which digests to believe: those that this run made, and those that one of the verifiers accepts."""

    verifiers: tuple[Verifier, ...]
    made_here: frozenset[str] = frozenset()

    @classmethod
    def of(cls, verifier: Verifier | None, signer: Signer | None, *made_here: str) -> Trust | None:
        """Whoever signs vouches for what was believed, so signing always checks signatures."""
        verifiers = tuple(filter(None, (verifier, signer.verifier if signer else None)))
        return cls(verifiers, frozenset(made_here)) if verifier or signer else None

    def accepts(self, repository: Repository, digest: str) -> bool:
        return digest in self.made_here or not all(it.objection(repository, digest) for it in self.verifiers)

    def require(self, repository: Repository, digest: str) -> None:
        if not self.accepts(repository, digest):
            verifier = self.verifiers[0]
            raise PublishError(
                f"{repository.name}@{digest} {verifier.objection(repository, digest)}",
                "Only a signed candidate is signed as a release, since anyone who can push could have written "
                "another. Publish it again with --sign-key, or name its signer with --key or --identity."
                if verifier.public_key
                else "Check the key or identity. If it is right, do not use this image.",
            )


def _check_cosign_and_key(key: str, site: Site) -> None:
    if not shutil.which("cosign", path=site.environment.get("PATH")):
        raise UnavailableError("Signatures need cosign 3, which is not on PATH.", "Install it from Sigstore.")
    # Not repeated in the message: a key's own text is the likeliest mistake.
    if key and "://" not in key and not key.startswith("pkcs11:") and not os.path.isfile(key):
        raise UsageError(
            "The key that was given is no file.", "Give a file, env://VARIABLE or a KMS address."
        )


def _cosign(
    words: Sequence[str], repository: Repository, digests: Sequence[str], **variables: str
) -> tuple[int, str]:
    transport = repository.transport
    if transport.login.password:  # As variables, which `ps` does not show.
        variables["COSIGN_REGISTRY_USERNAME"] = transport.login.username
        variables["COSIGN_REGISTRY_PASSWORD"] = transport.login.password
    if transport.ca_bundle:
        variables["SSL_CERT_FILE"] = transport.ca_bundle
    options = ["--allow-insecure-registry"] if transport.may_be_insecure else []
    options += ["--allow-http-registry"] if transport.origin.startswith("http://") else []
    references = [f"{repository.name}@{digest}" for digest in digests]
    return repository.site.run(["cosign", *words, *options, *references], **variables)
