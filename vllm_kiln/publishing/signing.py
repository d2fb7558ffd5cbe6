"""Sign and verify digests with cosign.

cosign makes and checks each signature, and we store it like any other document. So a signature has the same two
forms, and no other writer can drop it. An image also gets cosign's `.sig` and `.att` tags, which admission
controllers and registries' policies read.
"""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from vllm_kiln.errors import PublishError, UnavailableError, UsageError, last_lines
from vllm_kiln.evidence.records import now
from vllm_kiln.oci.manifests import OciManifest
from vllm_kiln.publishing import bundles, provenance
from vllm_kiln.publishing.attestations import Statement
from vllm_kiln.registry import cosign_tags
from vllm_kiln.registry.attachments import attach, attached
from vllm_kiln.registry.documents import Kind
from vllm_kiln.registry.repository import Repository, WithheldError
from vllm_kiln.registry.transport import RefusedError
from vllm_kiln.site.site import Site

_PREDICATE = "https://sigstore.dev/cosign/sign/v1"
SIGNATURE = Kind(bundles.MEDIA_TYPE, "signature.sigstore.json")
# cosign 3.1 deprecates the first flag, but has no other way to the tags. Only keyless signatures need it.
_UNDER_TAG = "--new-bundle-format=false"
_BUILT_IN_SERVICES = "--use-signing-config=false"
# With these two files cosign asks no server, so a signature by key tells no public log about a private image.
_NO_SERVICES = {
    "signing-config": "application/vnd.dev.sigstore.signingconfig.v0.2+json",
    "trusted-root": "application/vnd.dev.sigstore.trustedroot+json;version=0.1",
}
_PUBLIC_KEY = "KILN_PUBLIC_KEY"
# To check a signature by key, an older cosign needs Sigstore's servers.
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
            statement = {
                "_type": "https://in-toto.io/Statement/v1",
                "subject": [{"digest": {"sha256": digest.removeprefix("sha256:")}}],
                "predicateType": _PREDICATE,
                "predicate": {},
            }
            self._attach_signed(repository, subject, statement)

    def sign_image(
        self, repository: Repository, image: OciManifest, statements: Sequence[Statement] = ()
    ) -> list[str]:
        """Sign the image and the statements about it, also as clusters read them. Return what was left undone."""
        signed = [self._attest(repository, image, statement) for statement in statements]
        self.sign(repository, [image.digest])
        reasons = {"signature": self.sign_under_tag(repository, image.digest)}
        if signed:
            reasons["attestations"] = self._attest_under_tag(repository, image.digest, signed)
        return [
            f"{image.digest} is signed, but admission controllers may not find this signer's {what}. {reason}"
            for what, reason in reasons.items()
            if reason
        ]

    def sign_under_tag(self, repository: Repository, digest: str) -> str:
        """Return the reason if the registry does not take it."""
        if not self.verifier:
            return _write_keyless_tag(["sign"], repository, digest)
        if self.verifier.has_signed_under_tag(repository, digest):
            return ""
        claim = cosign_tags.claim_about(repository, digest)
        signature = bundles.signature_in(self._make_bundle(claim, "sign-blob"))
        layer = cosign_tags.signature_layer(claim, signature)
        try:
            cosign_tags.add_layers(repository, cosign_tags.tag_of(digest, "sig"), [layer])
        except (RefusedError, WithheldError) as error:
            return _rule_behind(error)
        return ""

    def _attest(self, repository: Repository, image: OciManifest, statement: Statement) -> bytes:
        """Return the statement's bundle, which this key may have attached earlier."""
        if self.verifier:
            for bundle in _bundles_of(repository, image):
                is_same = bundles.statement_in(bundle) == statement
                if is_same and not self.verifier.fault_in(bundle, statement["predicateType"], image.digest):
                    return bundle
        return self._attach_signed(repository, image, statement)

    def _attach_signed(self, repository: Repository, subject: OciManifest, statement: Statement) -> bytes:
        predicate_type = statement["predicateType"]
        content = json.dumps(statement).encode()
        bundle = self._make_bundle(content, "attest-blob", f"--type={predicate_type}", "--statement")
        annotations = {
            "dev.sigstore.bundle.content": "dsse-envelope",
            "dev.sigstore.bundle.predicateType": predicate_type,
            "in-toto.io/predicate-type": predicate_type,  # Trivy then downloads only the VEX.
        }
        kind = replace(SIGNATURE, annotations=annotations)
        served(repository, attach(repository, subject, kind, bundle, now()), self)
        return bundle

    def _attest_under_tag(self, repository: Repository, digest: str, signed: Sequence[bytes]) -> str:
        """Return the reason if the registry does not take them all."""
        if not self.verifier:
            return self._attest_keyless_under_tag(repository, digest, signed)
        layers = []
        for bundle in signed:
            predicate_type = str(bundles.statement_in(bundle)["predicateType"])
            layers.append(cosign_tags.attestation_layer(bundles.envelope_in(bundle), predicate_type))
        try:
            written = cosign_tags.add_layers(repository, cosign_tags.tag_of(digest, "att"), layers)
        except (RefusedError, WithheldError) as error:
            return _rule_behind(error)
        served(repository, written.digest, self)
        return ""

    def _attest_keyless_under_tag(self, repository: Repository, digest: str, signed: Sequence[bytes]) -> str:
        """cosign writes the tag once for each. The provenance goes first, in case the tag is immutable."""
        statements = [bundles.statement_in(bundle) for bundle in signed]
        statements.sort(key=lambda statement: statement["predicateType"] != provenance.PREDICATE)
        with self.site.cache.scratch() as folder:
            file = folder / "predicate.json"
            for statement in statements:
                file.write_text(json.dumps(statement["predicate"]))
                words = ["attest", f"--type={statement['predicateType']}", f"--predicate={file}"]
                if reason := _write_keyless_tag(words, repository, digest):
                    return reason
        return ""

    def _make_bundle(self, content: bytes, verb: str, *options: str) -> bytes:
        """Have cosign sign the content, whose file is the last word of the command."""
        with self.site.cache.scratch() as folder:
            command = ["cosign", verb, "--yes", f"--bundle={folder / 'bundle'}"]
            if self.key:
                command.append(f"--key={self.key}")
                for flag, media_type in _NO_SERVICES.items():
                    (folder / flag).write_text(json.dumps({"mediaType": media_type}))
                    command.append(f"--{flag}={folder / flag}")
            (folder / "content").write_bytes(content)
            exit_code, output = self.site.run([*command, *options, str(folder / "content")])
            if exit_code:
                raise PublishError(
                    f"cosign could not sign:\n{last_lines(output, 1)}", "Correct that, and run this again."
                )
            return (folder / "bundle").read_bytes()


def _write_keyless_tag(words: Sequence[str], repository: Repository, digest: str) -> str:
    """cosign writes these itself, with the certificate and the log's entry. Return the reason if it cannot."""
    exit_code, output = _run_cosign([*words, "--yes", _UNDER_TAG, _BUILT_IN_SERVICES], repository, digest)
    return f"cosign could not write the tag: {last_lines(output, 1)}" if exit_code else ""


def _rule_behind(error: RefusedError | WithheldError) -> str:
    """A registry's rule will not change on a second run. Any other fault stops the release."""
    if isinstance(error, RefusedError) and not error.is_by_rule:
        raise error
    return error.problem


def _bundles_of(repository: Repository, subject: OciManifest) -> list[bytes]:
    found = attached(repository, subject.digest, SIGNATURE, if_readable=True)
    return [content for _, _, content in found if bundles.is_bundle(content)]


def served(repository: Repository, digest: str, signer: Signer | None) -> OciManifest:
    """Read what this run wrote, or is about to sign. A policy may want a signature and a scan first."""
    try:
        return repository.manifest(digest)
    except WithheldError:
        # In the one form that every version of Harbor counts.
        reason = signer.sign_under_tag(repository, digest) if signer else ""
        if reason:
            repository.site.progress.note(f"warning: {digest} got no `.sig` tag. {reason}")
        return repository.await_manifest(digest)


@dataclass(frozen=True)
class Verifier:
    site: Site
    key: str = ""
    identity: str = ""
    issuer: str = ""
    public_key: str = ""
    _valid: set[tuple[bytes, str, str]] = field(default_factory=set, init=False, repr=False, compare=False)
    """`promote` meets each bundle twice, to trust it and to sign. cosign is asked once."""

    def __post_init__(self) -> None:
        if not self.public_key:
            _check_cosign_and_key(self.key, self.site)

    def objection(self, repository: Repository, digest: str) -> str:
        """Empty if the signature is there, in any form."""
        reason = ""
        found = _bundles_of(repository, repository.manifest(digest))
        for bundle in found:
            if bundles.statement_in(bundle).get("predicateType", _PREDICATE) == _PREDICATE:
                reason = self.fault_in(bundle, _PREDICATE, digest)
                if not reason:
                    return ""
        if self.key:
            if self.has_signed_under_tag(repository, digest):
                return ""
            output = "No signature by it was found."
        else:
            # Once cosign finds anybody's bundle, it looks under the tag only if it is told to.
            words = ["verify", *self._signer_flags]
            if found:
                words.append(_UNDER_TAG)
            exit_code, output = _run_cosign(words, repository, digest)
            if not exit_code:
                return ""
        return f"is not signed by {self._signer_name}:\n{last_lines(reason or output, 2)}"

    def has_signed_under_tag(self, repository: Repository, digest: str) -> bool:
        """Whether the key has a signature under the `.sig` tag. A keyless signature is not found this way."""
        signatures = []
        with suppress(WithheldError):
            signatures = cosign_tags.signatures_of(repository, digest)
        for claim, signature in signatures:
            with self.site.cache.scratch() as folder:
                (folder / "claim").write_bytes(claim)
                (folder / "bundle").write_bytes(bundles.around_signature(claim, signature))
                words = ["cosign", "verify-blob", f"--bundle={folder / 'bundle'}", *self._signer_flags]
                exit_code, _ = self.site.run(
                    [*words, str(folder / "claim")], **{_PUBLIC_KEY: self.public_key}
                )
            if not exit_code:
                return True
        return False

    def fault_in(self, bundle: bytes, predicate: str, digest: str) -> str:
        """Empty if the bundle is this signer's statement of that type about that digest."""
        if (bundle, predicate, digest) in self._valid:
            return ""
        claim = [f"--type={predicate}", "--digestAlg=sha256", f"--digest={digest.removeprefix('sha256:')}"]
        with self.site.cache.scratch() as folder:
            file = folder / SIGNATURE.file_name
            file.write_bytes(bundle)
            words = ["cosign", "verify-blob-attestation", f"--bundle={file}", *claim, *self._signer_flags]
            exit_code, reason = self.site.run(words, **{_PUBLIC_KEY: self.public_key})
        if exit_code:
            return reason or "cosign gave no reason"
        self._valid.add((bundle, predicate, digest))
        return ""

    @property
    def _signer_name(self) -> str:
        if self.identity:
            return self.identity
        return "the signing key" if self.public_key else "that key"

    @property
    def _signer_flags(self) -> list[str]:
        if self.key:
            return [f"--key={self.key}", "--insecure-ignore-tlog"]
        return [f"--certificate-identity={self.identity}", f"--certificate-oidc-issuer={self.issuer}"]


@dataclass(frozen=True)
class Trust:
    """Which digests to believe: those that this run made, and those that one of the verifiers accepts."""

    verifiers: tuple[Verifier, ...]
    made_here: frozenset[str] = frozenset()

    @classmethod
    def of(cls, verifier: Verifier | None, signer: Signer | None, *made_here: str) -> Trust | None:
        """Whoever signs vouches for what was believed, so signing always checks signatures."""
        if verifier is None and signer is None:
            return None
        verifiers = []
        if verifier:
            verifiers.append(verifier)
        if signer and signer.verifier:
            verifiers.append(signer.verifier)
        return cls(tuple(verifiers), frozenset(made_here))

    def accepts(self, repository: Repository, digest: str) -> bool:
        if digest in self.made_here:
            return True
        return any(not verifier.objection(repository, digest) for verifier in self.verifiers)

    def require(self, repository: Repository, digest: str) -> None:
        if self.accepts(repository, digest):
            return
        verifier = self.verifiers[0]
        if verifier.public_key:
            remedy = (
                "Only a signed candidate is signed as a release, since anyone who can push could have written "
                "another. Publish it again with --sign-key, or name its signer with --key or --identity."
            )
        else:
            remedy = "Check the key or identity. If it is right, do not use this image."
        raise PublishError(f"{repository.name}@{digest} {verifier.objection(repository, digest)}", remedy)


def _check_cosign_and_key(key: str, site: Site) -> None:
    need = f"Signatures need cosign {'.'.join(map(str, _LEAST_COSIGN))} or later"
    if not shutil.which("cosign", path=site.environment.get("PATH")):
        raise UnavailableError(f"{need}, which is not on PATH.", "Install it from Sigstore.")
    _, output = site.run(["cosign", "version", "--json"])
    # A build from source may have no number.
    version = re.search(r'"gitVersion": *"v?(\d+)\.(\d+)\.(\d+)', output)
    if version and tuple(map(int, version.groups())) < _LEAST_COSIGN:
        problem = f"{need}, but the one on PATH is {'.'.join(version.groups())}."
        raise UnavailableError(problem, "Install a newer one from Sigstore.")
    # The message does not repeat the value, because the likeliest mistake is to give the key's own text.
    if key and "://" not in key and not key.startswith("pkcs11:") and not os.path.isfile(key):
        raise UsageError("The key that was given is no file.", "Give a file, env://VARIABLE or a KMS URL.")


def _run_cosign(words: Sequence[str], repository: Repository, digest: str) -> tuple[int, str]:
    transport = repository.transport
    variables = {}
    if transport.login.password:  # As variables, which `ps` does not show.
        variables["COSIGN_REGISTRY_USERNAME"] = transport.login.username
        variables["COSIGN_REGISTRY_PASSWORD"] = transport.login.password
    if transport.ca_bundle:
        variables["SSL_CERT_FILE"] = transport.ca_bundle
    options = []
    if transport.may_be_insecure:
        options.append("--allow-insecure-registry")
    if transport.origin.startswith("http://"):
        options.append("--allow-http-registry")
    if transport.client_certificate:
        certificate, key = transport.client_certificate
        options += [f"--registry-client-cert={certificate}", f"--registry-client-key={key}"]
    return repository.site.run(["cosign", *words, *options, f"{repository.name}@{digest}"], **variables)
