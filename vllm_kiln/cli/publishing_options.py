"""The options of `publish`, `promote`, `verify`, `export` and `matrix`, and those that they share."""

from __future__ import annotations

import argparse
from pathlib import Path


def publish_options(verb: argparse.ArgumentParser) -> None:
    """Push a device's last build with its evidence, as a release or as a candidate"""
    verb.add_argument("--device", metavar="D", action="append", required=True, help="a name, glob or `all`")
    verb.add_argument("--repo", metavar="REPO", required=True, help="the repository, as HOST/PATH")
    verb.add_argument(
        "--report",
        metavar="FILE",
        type=Path,
        help="publish the images in this report, and add digests and tags to it",
    )
    push_options(verb)
    waiver_option(verb)


def promote_options(verb: argparse.ArgumentParser) -> None:
    """Release candidates by their attached evidence, or move the aliases back to a release"""
    verb.add_argument(
        "references", metavar="REPO@DIGEST", nargs="+", help="one for each platform; a tag works too"
    )
    _report(verb)
    waiver_option(verb)
    _release(verb)
    sign_options(verb)
    _trust(verb)
    login_options(verb)


def verify_options(verb: argparse.ArgumentParser) -> None:
    """Read back the evidence of a published image or an exported archive, and check it"""
    verb.add_argument("reference", metavar="REF|FILE", help="REPO:TAG, REPO@DIGEST or an archive")
    verb.add_argument("--require", choices=("static", "cpu", "device"), help="fail below this evidence level")
    _report(verb)
    _trust(verb)
    login_options(verb)


def export_options(verb: argparse.ArgumentParser) -> None:
    """Write one archive for a site with no network"""
    source = verb.add_mutually_exclusive_group(required=True)
    source.add_argument("--device", metavar="D", help="export its last build")
    source.add_argument(
        "--image", metavar="REF", help="export this published image, with its attached evidence"
    )
    verb.add_argument("--out", metavar="FILE", type=Path, required=True, help="a .tar or .tar.gz")
    _redistribution(verb)
    login_options(verb)


def matrix_options(verb: argparse.ArgumentParser) -> None:
    """Say what CI must build, and on which runners"""
    verb.add_argument("--device", metavar="D", action="append", help="only these (default: all)")
    verb.add_argument("--since", metavar="GITREF", help="only devices whose inputs differ from that commit's")
    verb.add_argument("--format", choices=("github", "gitlab"), default="github", help="(default: github)")


def push_options(verb: argparse.ArgumentParser) -> None:
    verb.add_argument("--candidate", action="store_true", help="release nothing yet, whatever the evidence")
    _release(verb)
    _redistribution(verb)
    sign_options(verb)
    login_options(verb)


def waiver_option(verb: argparse.ArgumentParser) -> None:
    verb.add_argument(
        "--waive",
        metavar="REASON",
        type=_reason,
        help="let the image go although it gave wrong answers in an earlier test; the evidence records this",
    )


def login_options(verb: argparse.ArgumentParser) -> None:
    group = verb.add_argument_group("registry login", "Without these, Docker's own login is used.")
    group.add_argument("--username", metavar="NAME", help="the account")
    group.add_argument("--password-stdin", action="store_true", help="read its password from standard input")


def sign_options(verb: argparse.ArgumentParser) -> None:
    choice = verb.add_argument_group("signing with cosign").add_mutually_exclusive_group()
    choice.add_argument(
        "--sign-key", metavar="KEY", help="a private key: a file, env://VARIABLE or a KMS address"
    )
    choice.add_argument("--sign-keyless", action="store_true", help="as the CI job, in Sigstore's public log")


def _trust(verb: argparse.ArgumentParser) -> None:
    group = verb.add_argument_group("checking signatures", "With one of these, only what is signed counts.")
    choice = group.add_mutually_exclusive_group()
    choice.add_argument("--key", metavar="KEY", help="the signer's public key")
    choice.add_argument("--identity", metavar="ID", help="the CI identity that signed; give --issuer too")
    group.add_argument("--issuer", metavar="URL", help="who vouched for that identity")


def _release(verb: argparse.ArgumentParser) -> None:
    verb.add_argument(
        "--accept-evidence",
        choices=("static", "cpu"),
        help="release at this level though the device has a higher one; the evidence records it",
    )
    verb.add_argument("--revision", metavar="N", type=_revision, help="(default: the next free one)")
    verb.add_argument("--forward-only", action="store_true", help="never move an alias to an older release")


def _redistribution(verb: argparse.ArgumentParser) -> None:
    verb.add_argument(
        "--allow-redistribution", action="store_true", help="your licence for the vendor's base allows this"
    )


def _report(verb: argparse.ArgumentParser) -> None:
    verb.add_argument("--report", metavar="FILE", type=Path, help="write the evidence as JSON")


def _reason(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("say why the failure does not matter")
    return " ".join(text.split())


def _revision(text: str) -> int:
    number = text.removeprefix("r")
    if not (number.isascii() and number.isdecimal() and 0 < int(number) < 10**9):
        raise argparse.ArgumentTypeError(f"{text!r} is not a revision such as 3")
    return int(number)
