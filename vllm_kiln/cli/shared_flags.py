"""The flags that several commands take."""

from argparse import ArgumentParser, BooleanOptionalAction
from pathlib import Path
from typing import Any

from vllm_kiln.cli import flag_values

PASSED_ON = "Arguments after `--` go to `vllm serve`."
MODEL = "ORG/NAME[@REVISION], modelscope://ORG/NAME or a folder"


def flag(where: Any, usage: str, help: str, **more: Any) -> None:
    """`usage` is `--switch`, `--flag VALUE`, `--flag a|b` or, for one that may be repeated, `--flag VALUE...`."""
    name, _, value = usage.partition(" ")
    if value.endswith("..."):
        more = {"metavar": value.removesuffix("..."), "action": "append", "default": [], **more}
    elif value.islower():
        more["choices"] = value.split("|")
    elif value:
        more = {"metavar": value, **more}
    else:
        more = {"action": "store_true", **more}
    where.add_argument(name, help=help, **more)


def add_running(verb: ArgumentParser, building: str) -> None:
    flag(verb, "--image REF", "the image to run (default: the device's latest)")
    flag(verb, "--rehearse", "run the device's rehearsal, on the CPU")
    flag(
        verb,
        "--cards 0,1",
        "the numbers of the accelerators to use (default: the first)",
        type=flag_values.cards,
    )
    flag(verb, "--build", building)
    flag(verb, "--base-image REF", "with --build: build on this image")
    flag(verb, "--vllm-source PATH|URL", "with --build: build this vLLM")


def add_devices(verb: ArgumentParser, required: bool = True) -> None:
    flag(verb, "--device D...", "a name, glob or `all`; repeat it, or use commas", required=required)
    base = verb.add_mutually_exclusive_group()
    flag(base, "--rehearse", "build on a public stand-in for the vendor's base image")
    flag(base, "--base-image REF", "build on this image, or this `docker save` file")
    flag(verb, "--vllm-source PATH|URL", "a tree, archive, wheel, URL or git+URL@REF")
    flag(verb, "--platform P", "linux/amd64 or linux/arm64 (default: this machine's)")


def add_locked(verb: ArgumentParser) -> None:
    flag(
        verb,
        "--locked",
        "fail on a missing or stale lock (default in CI)",
        action=BooleanOptionalAction,
    )


def add_engine(verb: ArgumentParser) -> None:
    flag(
        verb,
        "--engine auto|buildkit|classic",
        "build the Dockerfile with that builder; with auto, the tool makes the layers itself",
        default="auto",
    )


def add_testing(verb: ArgumentParser) -> None:
    group = verb.add_argument_group("smoke test", PASSED_ON)
    flag(group, "--model M", MODEL, default="")
    flag(group, "--checks FILE", "a file of your own requests and their expected answers")
    flag(group, "--run COMMAND", "your own test program; it gets the live server in OPENAI_BASE_URL")
    flag(group, "--require none|static|cpu|device", "fail below this evidence level")
    flag(
        group,
        "--timeout S",
        "the seconds for which each server may run (default: 600)",
        type=flag_values.seconds,
    )
    flag(group, "--cards 0,1", "the numbers of the accelerators to test on", type=flag_values.cards)
    flag(group, "--keep", "keep the server's container")
    add_report(group)
    add_waiver(verb)
    verb.set_defaults(vllm_arguments=())


def add_against(verb: ArgumentParser) -> None:
    group = verb.add_argument_group("comparison", "An image that is worse than the old one is not released.")
    flag(group, "--against REF", "the old image, or `latest` for the device's last release")
    add_prompts(group)
    add_accepting(group)


def add_prompts(where: Any) -> None:
    flag(where, "--prompts FILE", "your own requests, in the OpenAI batch format")


def add_accepting(where: Any) -> None:
    text = "accept an intended change that the comparison found; the evidence records the reason"
    flag(where, "--accept-change NAME=REASON...", text, type=flag_values.accepted_change)


def add_page(verb: ArgumentParser) -> None:
    flag(verb, "--html FILE", "write the results as one page for people to read", type=Path)


def add_pushing(verb: ArgumentParser) -> None:
    flag(verb, "--candidate", "push the image as a candidate, and do not release it")
    for declare in (add_releasing, add_redistribution, add_signing, add_login):
        declare(verb)


def add_sarif(verb: ArgumentParser) -> None:
    flag(verb, "--sarif FILE", "write the scan's findings as SARIF", type=Path)


def add_releasing(verb: ArgumentParser) -> None:
    add_sarif(verb)
    flag(verb, "--accept-evidence static|cpu", "release at this lower level; the evidence records it")
    flag(verb, "--revision N", "the release's number (default: the next free one)", type=flag_values.revision)
    flag(verb, "--forward-only", "never move an alias to an earlier release, even after a revert")


def add_waiver(verb: ArgumentParser) -> None:
    text = "allow this image to be published although it failed a test; the evidence records the reason"
    flag(verb, "--waive REASON", text, type=flag_values.reason)


def add_login(verb: ArgumentParser) -> None:
    group = verb.add_argument_group("registry login", "Without these, Docker's own login is used.")
    flag(group, "--username NAME", "the account")
    flag(group, "--password-stdin", "read its password from standard input")


def add_signing(verb: ArgumentParser) -> None:
    choice = verb.add_argument_group("signing with cosign").add_mutually_exclusive_group()
    flag(choice, "--sign-key KEY", "a private key: a file, env://VARIABLE or a KMS URL")
    flag(choice, "--sign-keyless", "sign as the CI job, in Sigstore's public log")


def add_trust(verb: ArgumentParser) -> None:
    group = verb.add_argument_group("checking signatures", "With one of these, only what is signed counts.")
    choice = group.add_mutually_exclusive_group()
    flag(choice, "--key KEY", "the signer's public key")
    flag(choice, "--identity ID", "the CI identity that signed; give --issuer too")
    flag(group, "--issuer URL", "the service that issued that identity")


def add_redistribution(verb: ArgumentParser) -> None:
    flag(
        verb,
        "--allow-redistribution",
        "confirm that your licence allows you to share the vendor's base image",
    )


def add_report(where: Any) -> None:
    flag(where, "--report FILE", "write the evidence as JSON", type=Path)
