"""From a command's flags to its registry login, its signer and the signer that it trusts."""

from vllm_kiln.commands.options import LoginOptions, SigningOptions, TrustOptions
from vllm_kiln.errors import UsageError
from vllm_kiln.publishing.signing import Signer, Verifier
from vllm_kiln.registry.access import Login
from vllm_kiln.registry.references import Reference
from vllm_kiln.registry.repository import Repository
from vllm_kiln.site.site import Site


def login_of(options: LoginOptions) -> Login | None:
    if bool(options.username) != (options.password is not None):
        raise UsageError("--username and --password-stdin go together.", "Give both, or use `docker login`.")
    password = options.password() if callable(options.password) else options.password
    return Login(options.username, password) if password else None


def open_repository(reference: Reference, options: LoginOptions, site: Site) -> Repository:
    return Repository(reference, site, login_of(options))


def signer_of(options: SigningOptions, site: Site) -> Signer | None:
    if options.sign_key == "":  # An unset variable must not turn signing off.
        raise UsageError("--sign-key is empty.", "Give a file, env://VARIABLE or a KMS URL.")
    if options.sign_key or options.sign_keyless:
        return Signer(site, options.sign_key or "")
    return None


def verifier_of(options: TrustOptions, site: Site) -> Verifier | None:
    given = (options.key, options.identity, options.issuer)
    if "" in given or bool(options.identity) != bool(options.issuer):
        raise UsageError(
            "To check signatures, give --key, or both --identity and --issuer; none may be empty."
        )
    if not any(given):
        return None
    return Verifier(site, options.key or "", options.identity or "", options.issuer or "")
