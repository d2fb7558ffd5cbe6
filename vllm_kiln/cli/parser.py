"""The verbs and their options. This imports nothing heavy, so that `--help` is instant."""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from vllm_kiln import __version__
from vllm_kiln.cli import publishing_options as publishing
from vllm_kiln.cli.patches_options import patches_options
from vllm_kiln.cli.serve_options import card_numbers, doctor_options, serve_options
from vllm_kiln.errors import UsageError, suggestion

_EPILOG = """\
With no verb, the verb is build: `%(prog)s --device cpu`.
Exit codes: 0 done; 2 bad usage or spec; 3 something to supply or start; 4 build, audit or patch failure;
5 smoke failure; 6 publishing refused or failed; 130 interrupted."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message, f"See `{self.prog} --help`.")

    def flags(self) -> list[str]:
        return list(self._option_string_actions)


def parse_arguments(words: Sequence[str], program: str) -> argparse.Namespace:
    words, passed_on = list(words), []
    if "--" in words:
        words, passed_on = words[: words.index("--")], words[words.index("--") + 1 :]
    parser, verbs = _parser(program)
    while words[:1] == ["--images"] and verbs.keys() & set(words[2::2]):  # It may stand before the verb.
        words = [*words[2:], *words[:2]]
    if words and words[0].startswith("-") and words[0] not in ("-h", "--help", "--version"):
        words.insert(0, "build")
    if words and not words[0].startswith("-") and words[0] not in verbs:
        parser.error(f"There is no verb {words[0]!r}.{suggestion(words[0], verbs)}")
    if not words:
        parser.error(
            f"Name a device to build, as in `{program} --device cpu`. `{program} list` shows them all."
        )
    arguments, unknown = parser.parse_known_args(words)
    verb = verbs[arguments.verb]
    if unknown:
        verb.error(f"{unknown[0]} is no option of {arguments.verb}.{suggestion(unknown[0], verb.flags())}")
    if passed_on and "vllm_arguments" not in arguments:
        verb.error(f"{arguments.verb} passes no arguments to vLLM.")
    arguments.vllm_arguments = tuple(passed_on)
    return arguments


def _parser(program: str) -> tuple[_Parser, dict[str, _Parser]]:
    parser = _Parser(
        prog=program,
        description="Build vLLM serving images, and prove that they serve correct answers.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"vllm-kiln {__version__}")
    subparsers = parser.add_subparsers(dest="verb", metavar="VERB", required=True)
    verbs = {}
    for name, add_options in _VERBS.items():
        verbs[name] = verb = subparsers.add_parser(
            name, help=add_options.__doc__, description=add_options.__doc__, allow_abbrev=False
        )
        add_options(verb)
        verb.add_argument(
            "--images",
            metavar="DIR",
            type=Path,
            action="append",
            default=[],
            help="a folder of your own NAME/device.toml",
        )
    return parser, verbs


def _build(verb: _Parser) -> None:
    """Render, build, audit and smoke-test images"""
    _devices(verb)
    _locked(verb)
    verb.add_argument(
        "--engine", choices=("auto", "buildkit", "classic"), default="auto", help="the builder to use"
    )
    verb.add_argument("--no-cache", action="store_true", help="build every layer and run every check again")
    verb.add_argument("--no-smoke", action="store_true", help="stop after the audit, at `static` evidence")
    verb.add_argument("--dry-run", action="store_true", help="say what would be built, and change nothing")
    verb.add_argument(
        "--from",
        dest="release",
        metavar="REF",
        help="a hotfix: add only new patches and packages to this release",
    )
    verb.add_argument("--push", metavar="REPO", help="publish each image that passes")
    publishing.push_options(verb)
    buildx = verb.add_argument_group(
        "buildx", "With any of these, all layers are built in one run of buildx."
    )
    buildx.add_argument("--builder", metavar="NAME", default="", help="a builder, which may be remote")
    buildx.add_argument(
        "--cache-from", metavar="CACHE", action="append", default=[], help="as buildx takes it"
    )
    buildx.add_argument("--cache-to", metavar="CACHE", action="append", default=[], help="as buildx takes it")
    _smoke_options(verb)


def _list(verb: _Parser) -> None:
    """Show the devices, their stacks and what each needs"""
    verb.add_argument("--json", action="store_true", help="print a JSON list")


def _render(verb: _Parser) -> None:
    """Write a Dockerfile and its context for plain `docker build`"""
    _devices(verb)
    _locked(verb)
    verb.add_argument("--out", metavar="DIR", type=Path, required=True, help="write DIR/DEVICE/")


def _lock(verb: _Parser) -> None:
    """Write a device's lock, or check that it is up to date"""
    _devices(verb)
    choice = verb.add_mutually_exclusive_group()
    choice.add_argument("--check", action="store_true", help="fail if the lock is stale, and write nothing")
    choice.add_argument(
        "--upgrade-package", metavar="P", action="append", default=[], help="take the newest P that fits"
    )


def _smoke(verb: _Parser) -> None:
    """Audit and smoke-test an image, which carries its own spec"""
    verb.add_argument("--image", metavar="REF", required=True, help="the image to test")
    verb.add_argument("--attach", action="store_true", help="upload the evidence to the image's registry")
    publishing.sign_options(verb)
    publishing.login_options(verb)
    _smoke_options(verb)


def _serve(verb: _Parser) -> None:
    """Start a serving container with the right flags, or print how"""
    serve_options(verb)
    verb.add_argument(
        "--timeout", metavar="S", type=_seconds, default=1800.0, help="the wait (default: 1800)"
    )


def _devices(verb: _Parser) -> None:
    verb.add_argument(
        "--device",
        metavar="D",
        action="append",
        required=True,
        help="a name, glob or `all`; repeat it, or use commas",
    )
    base = verb.add_mutually_exclusive_group()
    base.add_argument(
        "--rehearse", action="store_true", help="run the recipe on a stand-in for the vendor's base"
    )
    base.add_argument("--base-image", metavar="REF", help="build on this image, or this `docker save` file")
    verb.add_argument("--vllm-source", metavar="PATH|URL", help="a tree, archive, wheel, URL or git+URL@REF")
    verb.add_argument("--platform", metavar="P", help="linux/amd64 or linux/arm64 (default: this machine's)")


def _locked(verb: _Parser) -> None:
    verb.add_argument(
        "--locked",
        action=argparse.BooleanOptionalAction,
        help="fail on a missing or stale lock (default in CI)",
    )


def _smoke_options(verb: _Parser) -> None:
    group = verb.add_argument_group("smoke test", "Arguments after `--` go to `vllm serve`.")
    group.add_argument(
        "--model", metavar="M", default="", help="ORG/NAME[@REVISION], modelscope://ORG/NAME or a folder"
    )
    group.add_argument(
        "--require", choices=("none", "static", "cpu", "device"), help="fail below this evidence level"
    )
    group.add_argument(
        "--timeout", metavar="S", type=_seconds, default=600.0, help="the deadline (default: 600)"
    )
    group.add_argument("--cards", metavar="0,1", type=card_numbers, default=(), help="the cards to test on")
    group.add_argument("--keep", action="store_true", help="keep the server's container")
    group.add_argument("--report", metavar="FILE", type=Path, help="write the evidence as JSON")
    publishing.waiver_option(verb)
    verb.set_defaults(vllm_arguments=())


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


_VERBS = {
    "build": _build,
    "list": _list,
    "render": _render,
    "lock": _lock,
    "smoke": _smoke,
    "serve": _serve,
    "doctor": doctor_options,
    "patches": patches_options,
    "publish": publishing.publish_options,
    "promote": publishing.promote_options,
    "verify": publishing.verify_options,
    "export": publishing.export_options,
    "matrix": publishing.matrix_options,
}
