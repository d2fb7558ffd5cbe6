"""From a verb's options to a repository, a signer and a verifier."""

from __future__ import annotations

import argparse
import sys

from vllm_kiln.cli.terminal import Terminal
from vllm_kiln.errors import UsageError
from vllm_kiln.publishing.signing import Signer, Verifier
from vllm_kiln.registry.logins import Login, docker_login
from vllm_kiln.registry.references import Reference
from vllm_kiln.registry.repository import Repository
from vllm_kiln.registry.transport import Transport
from vllm_kiln.site.settings import Site


def given_login(arguments: argparse.Namespace) -> Login | None:
    """Standard input can be read once, so the answer is kept with the options."""
    if bool(arguments.username) != arguments.password_stdin:
        raise UsageError("--username and --password-stdin go together.", "Give both, or use `docker login`.")
    if arguments.username and "login" not in arguments:
        password = sys.stdin.read().removeprefix("\ufeff").rstrip("\r\n")
        if not password:
            raise UsageError("--password-stdin read nothing.", 'Pipe it in: printf %s "$PASSWORD" | ...')
        arguments.login = Login(arguments.username, password)
    return arguments.login if arguments.username else None


def open_repository(reference: Reference, arguments: argparse.Namespace, site: Site) -> Repository:
    login = given_login(arguments) or docker_login(reference.registry)
    return Repository(reference, Transport(reference.registry, login, site, Terminal()))


def signer(arguments: argparse.Namespace) -> Signer | None:
    if arguments.sign_key == "":  # An unset variable must not turn signing off.
        raise UsageError("--sign-key is empty.", "Give a file, env://VARIABLE or a KMS address.")
    return Signer(arguments.sign_key or "") if arguments.sign_key or arguments.sign_keyless else None


def verifier(arguments: argparse.Namespace) -> Verifier | None:
    given = (arguments.key, arguments.identity, arguments.issuer)
    if "" in given or bool(arguments.identity) != bool(arguments.issuer):
        raise UsageError(
            "To check signatures, give --key, or both --identity and --issuer; none may be empty."
        )
    return Verifier(*(value or "" for value in given)) if any(given) else None
