"""Sign and verify digests with cosign.

cosign makes and checks each signature, and we store it like any other document. So a signature has the same two
forms, and no other writer can drop it. cosign's older form, under a `.sig` tag, is added for those who need it: a
registry's policy, or a program that cannot find ours.
"""

from __future__ import annotations

import base64
import json
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from vllm_kiln.errors import PublishError, UnavailableError, UsageError, last_lines
from vllm_kiln.evidence.records import now
from vllm_kiln.registry.attachments import attach, attached, listed_for_others
from vllm_kiln.registry.documents import Kind
from vllm_kiln.registry.repository import OciManifest, Repository, WithheldError
from vllm_kiln.site.site import Site

_PREDICATE = "https://sigstore.dev/cosign/sign/v1"
SIGNATURE = Kind(
    "application/vnd.dev.sigstore.bundle.v0.3+json",
    "signature.sigstore.json",
    {"dev.sigstore.bundle.content": "dsse-envelope", "dev.sigstore.bundle.predicateType": _PREDICATE},
)
_BUNDLE_KEYS = {"mediaType", "verificationMaterial", "dsseEnvelope"}
_UNDER_TAG = "--new-bundle-format=false"
_OWN_SERVICES = "--use-signing-config=false"
_PUBLIC_KEY = "KILN_PUBLIC_KEY"
# Before it, checking a signature by key needs Sigstore's servers.
_LEAST_COSIGN = (3, 0, 4)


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
        """What this key has signed already is not signed again."""
        for digest in digests:
            subject = served(repository, digest, self)
            if self.verifier and not self.verifier.objection(repository, digest):
                continue
            with self.site.cache.scratch() as folder:
                bundle = folder / SIGNATURE.file_name
                self._run(repository, digest, "--upload=false", f"--bundle={bundle}")
                signature = attach(repository, subject, SIGNATURE, bundle.read_bytes(), now())
            served(repository, signature, self)

    def sign_image(self, repository: Repository, image: OciManifest) -> list[str]:
        """Clusters check this signature too, with cosign's own code. Return what was left undone."""
        self.sign(repository, [image.digest])
        signatures = {digest for _, digest, _ in attached(repository, image, SIGNATURE, if_readable=True)}
        try:
            if not signatures <= listed_for_others(repository, image):
                self.sign_under_tag(repository, image.digest)
        except CosignError as error:
            return [f"{image.digest} is signed, but only `verify` will find the signature. {error.problem}"]
        return []

    def attest(self, repository: Repository, image: OciManifest, statement: bytes) -> None:
        """Sign the statement itself, where `cosign verify-attestation` and admission controllers look for it."""
        predicate = json.loads(statement)["predicateType"]
        kind = replace(
            SIGNATURE, annotations={**SIGNATURE.annotations, "dev.sigstore.bundle.predicateType": predicate}
        )
        for _, _, content in (
            attached(repository, image, SIGNATURE, if_readable=True) if self.verifier else ()
        ):
            is_same = _is_bundle(content) and _payload(content) == json.loads(statement)
            if is_same and self.verifier and not self.verifier.fault_in(content, predicate, image.digest):
                return
        with self.site.cache.scratch() as folder:
            (folder / "statement").write_bytes(statement)
            words = ["attest-blob", "--yes", f"--statement={folder}/statement", f"--bundle={folder}/bundle"]
            self._succeed(self.site.run(["cosign", *words, f"--type={predicate}", *self._by_key]))
            served(repository, attach(repository, image, kind, (folder / "bundle").read_bytes(), now()), self)

    def sign_under_tag(self, repository: Repository, digest: str) -> None:
        self._run(repository, digest, _UNDER_TAG, _OWN_SERVICES)

    def _run(self, repository: Repository, digest: str, *options: str) -> None:
        self._succeed(_cosign(["sign", "--yes", *self._by_key, *options], repository, digest))

    @property
    def _by_key(self) -> list[str]:
        """A signature made with a key tells no public log about a private image."""
        return [f"--key={self.key}", _OWN_SERVICES, "--tlog-upload=false"] if self.key else []

    @staticmethod
    def _succeed(result: tuple[int, str]) -> None:
        exit_code, output = result
        if exit_code:
            raise CosignError(
                f"cosign could not sign:\n{last_lines(output, 1)}", "Correct that, and run this again."
            )


class CosignError(PublishError):
    pass


def served(repository: Repository, digest: str, signer: Signer | None) -> OciManifest:
    """Read what this run wrote, or is about to sign. A policy may want a signature and a scan first."""
    try:
        return repository.manifest(digest)
    except WithheldError:
        if signer:  # In the one form that every version of Harbor counts.
            signer.sign_under_tag(repository, digest)
        return repository.await_manifest(digest)


@dataclass(frozen=True)
class Verifier:
    site: Site
    key: str = ""
    identity: str = ""
    issuer: str = ""
    public_key: str = ""

    def __post_init__(self) -> None:
        if not self.public_key:
            _check_cosign_and_key(self.key, self.site)

    def objection(self, repository: Repository, digest: str) -> str:
        """Empty if the signature is there, in any form."""
        found = attached(repository, repository.manifest(digest), SIGNATURE, if_readable=True)
        bundles, reason = [content for _, _, content in found if _is_bundle(content)], ""
        for bundle in (it for it in bundles if _payload(it).get("predicateType", _PREDICATE) == _PREDICATE):
            if not (reason := self.fault_in(bundle, _PREDICATE, digest)):
                return ""
        # Once cosign finds anybody's bundle, it looks under the tag only if it is told to.
        words = ["verify", *self._who, *([_UNDER_TAG] if bundles else [])]
        exit_code, output = _cosign(words, repository, digest, **{_PUBLIC_KEY: self.public_key})
        signer = self.identity or ("the signing key" if self.public_key else "that key")
        return f"is not signed by {signer}:\n{last_lines(reason or output, 2)}" if exit_code else ""

    def fault_in(self, bundle: bytes, predicate: str, digest: str) -> str:
        """Empty if the bundle is this signer's statement of that type about that digest."""
        claim = [f"--type={predicate}", "--digestAlg=sha256", f"--digest={digest.removeprefix('sha256:')}"]
        with self.site.cache.scratch() as folder:
            (file := folder / SIGNATURE.file_name).write_bytes(bundle)
            words = ["cosign", "verify-blob-attestation", f"--bundle={file}", *claim, *self._who]
            exit_code, reason = self.site.run(words, **{_PUBLIC_KEY: self.public_key})
        return (reason or "cosign gave no reason") if exit_code else ""

    @property
    def _who(self) -> list[str]:
        by_identity = [f"--certificate-identity={self.identity}", f"--certificate-oidc-issuer={self.issuer}"]
        return [f"--key={self.key}", "--insecure-ignore-tlog"] if self.key else by_identity


def _payload(bundle: bytes) -> dict[str, object]:
    """What a bundle claims. Nothing has checked that yet."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return dict(json.loads(base64.b64decode(json.loads(bundle)["dsseEnvelope"]["payload"])))
    return {}


def _is_bundle(content: bytes) -> bool:
    """cosign reads any other file in an older format, where it may believe a key that the file itself gives."""
    try:
        return bool(json.loads(content).keys() == _BUNDLE_KEYS)
    except (ValueError, AttributeError, RecursionError):
        return False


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
    need = f"Signatures need cosign {'.'.join(map(str, _LEAST_COSIGN))} or later"
    if not shutil.which("cosign", path=site.environment.get("PATH")):
        raise UnavailableError(f"{need}, which is not on PATH.", "Install it from Sigstore.")
    # A build from source may have no number.
    version = re.search(
        r'"gitVersion": *"v?(\d+)\.(\d+)\.(\d+)', site.run(["cosign", "version", "--json"])[1]
    )
    if version and tuple(map(int, version.groups())) < _LEAST_COSIGN:
        problem = f"{need}, but the one on PATH is {'.'.join(version.groups())}."
        raise UnavailableError(problem, "Install a newer one from Sigstore.")
    # Not repeated in the message: a key's own text is the likeliest mistake.
    if key and "://" not in key and not key.startswith("pkcs11:") and not os.path.isfile(key):
        raise UsageError(
            "The key that was given is no file.", "Give a file, env://VARIABLE or a KMS address."
        )


def _cosign(words: Sequence[str], repository: Repository, digest: str, **variables: str) -> tuple[int, str]:
    transport = repository.transport
    if transport.login.password:  # As variables, which `ps` does not show.
        variables["COSIGN_REGISTRY_USERNAME"] = transport.login.username
        variables["COSIGN_REGISTRY_PASSWORD"] = transport.login.password
    if transport.ca_bundle:
        variables["SSL_CERT_FILE"] = transport.ca_bundle
    options = ["--allow-insecure-registry"] if transport.may_be_insecure else []
    options += ["--allow-http-registry"] if transport.origin.startswith("http://") else []
    if transport.client_certificate:
        certificate, key = transport.client_certificate
        options += [f"--registry-client-cert={certificate}", f"--registry-client-key={key}"]
    return repository.site.run(["cosign", *words, *options, f"{repository.name}@{digest}"], **variables)
