"""The commands and their flags. This imports nothing heavy, so that `--help` is instant."""

import argparse
import ipaddress
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from vllm_kiln._util.version import __version__
from vllm_kiln.errors import UsageError, suggestion

_EPILOG = """\
With no command, the command is build: `%(prog)s --device cpu`.

Exit codes: 0 done; 2 bad usage or spec; 3 something to supply or start; 4 build, audit or patch failure;
5 smoke failure or a worse image; 6 publishing refused or failed; 130 interrupted."""
_PASSED_ON = "Arguments after `--` go to `vllm serve`."
_MODEL = "ORG/NAME[@REVISION], modelscope://ORG/NAME or a folder"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message, f"See `{self.prog} --help`.")

    def flags(self) -> list[str]:
        return list(self._option_string_actions)


def parse_arguments(words: Sequence[str], program: str) -> argparse.Namespace:
    words = list(words)
    passed_on = []
    if "--" in words:
        dashes = words.index("--")
        passed_on = words[dashes + 1 :]
        words = words[:dashes]
    parser, verbs = build_parser(program)
    while words[:1] == ["--images"] and verbs.keys() & set(words[2::2]):  # It may come before the command.
        words = [*words[2:], *words[:2]]
    if not words:
        parser.error(
            f"Name a device to build, as in `{program} --device cpu`. `{program} list` shows them all."
        )
    if words[0].startswith("-") and words[0] not in ("-h", "--help", "--version"):
        words.insert(0, "build")
    if not words[0].startswith("-") and words[0] not in verbs:
        parser.error(f"There is no command {words[0]!r}.{suggestion(words[0], verbs)}")
    arguments, unknown = parser.parse_known_args(words)
    verb = verbs[arguments.verb]
    if unknown:
        verb.error(f"{unknown[0]} is no option of {arguments.verb}.{suggestion(unknown[0], verb.flags())}")
    if arguments.verb == "build" and not (arguments.device or arguments.offline):
        verb.error("the following arguments are required: --device")
    if "command" in arguments:
        arguments.command = passed_on
    elif passed_on and "vllm_arguments" not in arguments:
        verb.error(f"{arguments.verb} passes no arguments to vLLM.")
    elif passed_on:
        arguments.vllm_arguments = tuple(passed_on)
    if "accept_change" in arguments:
        arguments.accept_change = dict(arguments.accept_change)
    return arguments


def build_parser(program: str) -> tuple[Parser, dict[str, Parser]]:
    about = "Build vLLM serving images, and prove that they serve correct answers."
    parser = Parser(program, None, about, _EPILOG, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--version", action="version", version=f"vllm-kiln {__version__}")
    verbs = [_init, _build, _list, _show, _render, _lock, _smoke, _compare, _serve, _shell, _doctor, _patches]
    verbs += [_upgrade, _publish, _promote, _verify, _releases, _scan, _export, _matrix, _diff, _clean]
    return parser, _commands(parser, "verb", {verb.__name__[1:]: verb for verb in verbs}, "images")


def _commands(
    parent: Parser, kind: str, declared: Mapping[str, Callable[[Parser], None]], images: str
) -> dict[str, Parser]:
    commands = {}
    group = parent.add_subparsers(dest=kind, metavar=kind.upper(), required=True)
    for name, declare in declared.items():
        commands[name] = group.add_parser(
            name, help=declare.__doc__, description=declare.__doc__, allow_abbrev=False
        )
        declare(commands[name])
        _flag(
            commands[name], "--images DIR...", "a folder of your own NAME/device.toml", dest=images, type=Path
        )
    return commands


def _flag(where: Any, usage: str, help: str, **more: Any) -> None:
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


def _build(verb: Parser) -> None:
    """Render, build, audit and smoke-test images"""
    _devices(verb, required=False)
    _locked(verb)
    _flag(verb, "--offline ARCHIVE", "fetch nothing, and build from what `export --inputs` wrote")
    _flag(
        verb,
        "--engine auto|buildkit|classic",
        "build the Dockerfile with that builder; with auto, the tool makes the layers itself",
        default="auto",
    )
    _flag(verb, "--no-cache", "build every layer and run every check again")
    _flag(verb, "--no-smoke", "stop after the audit, at `static` evidence")
    _flag(verb, "--dry-run", "check the lock and the patches, say what would be built, and change nothing")
    _flag(verb, "--from REF", "a hotfix: add only new patches and packages to this release", dest="hotfix_of")
    _flag(verb, "--push REPO", "publish each image that passes")
    _pushing(verb)
    buildx = verb.add_argument_group("buildx", "With any of these, buildx builds the Dockerfile.")
    _flag(buildx, "--builder NAME", "a builder, which may be remote")
    _flag(buildx, "--cache-from CACHE...", "a cache to read, such as type=registry,ref=REF")
    _flag(buildx, "--cache-to CACHE...", "a cache to write, in the same form")
    _testing(verb)
    _against(verb)
    _page(verb)


def _list(verb: Parser) -> None:
    """Show the devices, yours first, and whether each is built, stale or proved"""
    _flag(verb, "--json", "print a JSON list")


def _init(verb: Parser) -> None:
    """Start a device of your own, and a pipeline that builds it"""
    _flag(verb, "name NAME", "write DIR/NAME/device.toml (default DIR: my-images)")
    _flag(verb, "--extends D", "the device to start from (default: cpu)", default="cpu")
    _flag(verb, "--ci github|gitlab", "also write a pipeline for this repository")


def _show(verb: Parser) -> None:
    """Print a device merged with its parents, with the file that set each value"""
    subject = verb.add_mutually_exclusive_group(required=True)
    _flag(subject, "--device D", "the device")
    _flag(subject, "--schema", "print the device file's JSON schema, for editors")
    _flag(verb, "--json", "print JSON")


def _diff(verb: Parser) -> None:
    """Say what differs between two devices, local images or published ones"""
    _flag(verb, "a A", "a device, an image on the engine, or HOST/PATH:TAG")
    _flag(verb, "b B", "another")
    _flag(verb, "--platform P", "the one to compare (default: this machine's)")
    _flag(verb, "--json", "print JSON")
    _login(verb)


def _clean(verb: Parser) -> None:
    """Remove old layers and downloads, and keep what the last builds need"""
    _flag(verb, "--repo REPO", "delete old candidates in this repository, and nothing on this machine")
    _flag(verb, "--older-than AGE", "with --repo: how long ago a candidate was last tested (default: 30d)")
    _flag(verb, "--dry-run", "say what would be removed")
    _login(verb)


def _render(verb: Parser) -> None:
    """Write a Dockerfile and its context for plain `docker build`"""
    _devices(verb)
    _locked(verb)
    _flag(verb, "--out DIR", "write DIR/DEVICE/", type=Path, required=True)
    _flag(verb, "--engine buildkit|classic", "buildkit is shorter; any builder takes classic, the default")


def _lock(verb: Parser) -> None:
    """Write a device's lock, or check that it is up to date"""
    _devices(verb)
    choice = verb.add_mutually_exclusive_group()
    _flag(choice, "--check", "fail if the lock is stale, and write nothing")
    _flag(choice, "--upgrade", "take the OS's updates, and the newest packages that fit this vLLM")
    _flag(choice, "--upgrade-package P...", "take the newest P that fits; `os` is the OS and its packages")


def _smoke(verb: Parser) -> None:
    """Audit and smoke-test any image that has vLLM, whoever built it"""
    _flag(verb, "--image REF", "the image to test", required=True)
    _flag(verb, "--device D", "for an image that we did not build: the device whose card it is for")
    _flag(verb, "--no-weights", "test --model from its small files alone, whatever its size")
    _flag(verb, "--attach", "upload the evidence to the image's registry")
    _signing(verb)
    _login(verb)
    _testing(verb)
    _against(verb)
    _page(verb)


def _compare(verb: Parser) -> None:
    """Serve two images here, and say whether the new one is worse"""
    verb.epilog = "Arguments after `--` go to `vllm serve` in both images."
    _flag(
        verb, "old OLD", "the image that runs today: a local one, a published one, or a device's last build"
    )
    _flag(verb, "new NEW", "the image that is to replace it")
    _flag(verb, "--model M", f"{_MODEL} (default: the images' own, or the smoke test's)", default="")
    _prompts(verb)
    _flag(
        verb, "--no-weights", "compare only the model's template, tokenizer and parsers, from its small files"
    )
    _accepting(verb)
    _flag(verb, "--device D", "for images that we did not build: the device whose card they are for")
    _flag(verb, "--cards 0,1", "the cards to compare on", type=_cards)
    _flag(verb, "--timeout S", "the seconds for which each server may run (default: 1800)", type=_seconds)
    _flag(verb, "--json", "print JSON")
    _page(verb)
    _login(verb)
    verb.set_defaults(vllm_arguments=())


def _serve(verb: Parser) -> None:
    """Start a serving container with the right flags, or print how"""
    verb.epilog = _PASSED_ON
    _flag(verb, "--device D", "the device to serve on", required=True)
    _flag(verb, "--model M", f"{_MODEL} (default: the image's own)", default="")
    _running(verb, "build it first with no smoke test, and replace its server on this port")
    _flag(verb, "--port N", "the host's port (default: 8000)", type=_port)
    _flag(verb, "--host IP", "its address (default: 127.0.0.1)", type=_address)
    _flag(verb, "--allow-no-key", "let other machines use the server without an API key")
    _flag(verb, "--print docker|podman|compose|k8s", "print this form, and start nothing", dest="form")
    _flag(verb, "--timeout S", "the seconds to wait until it is ready (default: 1800)", type=_seconds)
    cluster = verb.add_argument_group("Kubernetes", "These go with `--print k8s`.")
    _flag(cluster, "--name NAME", "the name of the objects, or of Compose's service (default: kiln-DEVICE)")
    _flag(cluster, "--namespace NAME", "their namespace (default: kubectl's)")
    _flag(cluster, "--replicas N", "the number of pods (default: 1)", type=int)
    _flag(cluster, "--memory SIZE", "each pod's memory, such as 16Gi (default: by the model)")
    _flag(cluster, "--cpus N", "each pod's cores (default: 2)", type=float)
    _flag(cluster, "--cache-size SIZE", "the compile caches' volume, such as 20Gi; 0 for none")
    _flag(cluster, "--group GID...", "the group that may open the accelerator on the nodes", type=int)
    _login(verb)
    verb.set_defaults(vllm_arguments=())


def _shell(verb: Parser) -> None:
    """Open a shell in an image, with its cards and the current folder"""
    verb.epilog = "A command after `--` runs in place of the shell. Its exit code becomes that of `shell`."
    _flag(verb, "--device D", "the device", required=True)
    _running(verb, "build it first, with no smoke test")
    _flag(verb, "--user USER", "the user in the container, such as root (default: you)")
    verb.set_defaults(command=())


def _running(verb: Parser, building: str) -> None:
    _flag(verb, "--image REF", "the image to run (default: the device's latest)")
    _flag(verb, "--rehearse", "run the device's rehearsal, on the CPU")
    _flag(verb, "--cards 0,1", "the cards to use (default: the first)", type=_cards)
    _flag(verb, "--build", building)
    _flag(verb, "--base-image REF", "with --build: build on this image")
    _flag(verb, "--vllm-source PATH|URL", "with --build: build this vLLM")


def _doctor(verb: Parser) -> None:
    """Check the engine, disk, mirrors, cards and driver"""
    _flag(verb, "--device D", "the device to check for (default: the one that fits)")


def _patches(verb: Parser) -> None:
    """Add a pull request as a patch, list patches, check them, or export a tree's changes"""
    actions = {"add": _patches_add, "list": _patches_list, "check": _patches_check, "export": _patches_export}
    # An action's values replace the command's, so an --images on either side needs a name of its own.
    _commands(verb, "action", actions, "more_images")


def _patches_add(action: Parser) -> None:
    """Save a pull request, commit or diff beside the device file, and list it there"""
    _flag(action, "address URL", "on GitHub, GitLab or Gitee, or of any diff")
    _flag(action, "--device D...", "a device of your own", required=True)
    _flag(action, "--reverse", "undo that change")
    _flag(action, "--update", "replace the diff that was saved from this URL before")
    _flag(
        action, "--drop PATH...", "leave out its changes to this file outside the package; * matches any text"
    )
    _flag(action, "--target PACKAGE", "the import name of the package to patch (default: by its paths)")
    _flag(action, "--base-image REF", "check it against what this image has installed")
    _flag(action, "--platform P", "whose lock to use (default: this machine's)")


def _patches_list(action: Parser) -> None:
    """Show every patch, with its range, reason and removal condition"""
    _flag(action, "--device D...", "only the patches of these devices")
    _flag(action, "--json", "print JSON")


def _patches_check(action: Parser) -> None:
    """Say how a device's patches fare on a release, which is only read"""
    _flag(action, "--device D...", "the device", required=True)
    _flag(action, "--platform P", "whose lock to use (default: this machine's)")
    subject = action.add_mutually_exclusive_group()
    _flag(subject, "--vllm VERSION", "a release, or `latest` (default: the device's)")
    _flag(subject, "--base-image REF", "read what this image has installed")
    _flag(action, "--package NAME==VERSION...", "another patched package, such as vllm-ascend==0.23.0")
    _flag(action, "--patch ID...", "report only this patch")
    _flag(action, "--json", "print JSON")


def _patches_export(action: Parser) -> None:
    """Write the diffs between a tracked vLLM tree and its release"""
    _flag(action, "--device D...", "the device", required=True)
    _flag(action, "--vllm-source PATH", "the tree (default: the device's)", type=Path)
    _flag(action, "--out DIR", "where to write (default: patches/ beside the device file)", type=Path)
    _flag(action, "--check", "fail if the diffs are stale, and write nothing")


def _upgrade(verb: Parser) -> None:
    """Move a device to another vLLM release, if it builds and passes its tests there"""
    _flag(verb, "--device D...", "the device", required=True)
    _flag(verb, "--vllm VERSION", "a release, `latest`, `nightly` or a commit (default: latest)")
    _flag(verb, "--dry-run", "report on the patches, flags and packages; build and write nothing")
    _flag(verb, "--drop-upstream-patches", "take the patches that the new release has out of the device")
    _flag(verb, "--json", "print JSON in place of Markdown")
    _flag(verb, "--platform P", "the one to build and test (default: this machine's)")
    _flag(
        verb,
        "--engine auto|buildkit|classic",
        "build the Dockerfile with that builder; with auto, the tool makes the layers itself",
        default="auto",
    )
    _flag(verb, "--no-smoke", "accept the new release after the audit, at `static` evidence")
    _testing(verb)
    _against(verb)


def _publish(verb: Parser) -> None:
    """Push a device's last build with its evidence, as a release or as a candidate"""
    _flag(verb, "--device D...", "a name, glob or `all`", required=True)
    _flag(verb, "--repo REPO", "the repository, as HOST/PATH", required=True)
    _flag(verb, "--platform P", "its last build for this platform (default: its newest build)")
    _flag(
        verb, "--report FILE", "publish the images in this report, and add digests and tags to it", type=Path
    )
    _pushing(verb)
    _waiver(verb)
    _accepting(verb)


def _promote(verb: Parser) -> None:
    """Release candidates by their attached evidence, or move the aliases back to a release"""
    _flag(verb, "references REPO@DIGEST", "one for each platform; a tag works too", nargs="+")
    for declare in (_report, _waiver, _accepting, _releasing, _signing, _trust, _login):
        declare(verb)


def _verify(verb: Parser) -> None:
    """Read back the evidence of a published image or an exported archive, and check it"""
    _flag(verb, "reference REF|FILE", "REPO:TAG, REPO@DIGEST or an archive")
    _flag(verb, "--require static|cpu|device", "fail below this evidence level")
    _report(verb)
    _page(verb)
    _trust(verb)
    _login(verb)


def _releases(verb: Parser) -> None:
    """List the releases and candidates in a repository, and pull nothing"""
    _flag(verb, "repo REPO", "the repository, as HOST/PATH")
    _flag(verb, "--device D", "only those of this device, or of this glob")
    _flag(verb, "--json", "print JSON")
    _login(verb)


def _scan(verb: Parser) -> None:
    """Scan an image for vulnerabilities with Grype; a published one is not pulled"""
    _flag(verb, "--device D", "scan its last build, or judge --image by its policy")
    _flag(verb, "--image REF", "an image on the engine, or a published one")
    for declare in (_report, _sarif, _trust, _login):
        declare(verb)


def _export(verb: Parser) -> None:
    """Write one archive for a site with no network"""
    source = verb.add_mutually_exclusive_group(required=True)
    _flag(source, "--device D", "export its last build")
    _flag(source, "--image REF", "export this published image, with its attached evidence")
    _flag(verb, "--out FILE", "a .tar or .tar.gz", type=Path, required=True)
    _flag(
        verb, "--platform P", "the other site's (default: the newest build's; with --inputs, this machine's)"
    )
    _flag(verb, "--accept-evidence static|cpu", "export at this lower level; the evidence records it")
    _waiver(verb)
    _redistribution(verb)
    _sarif(verb)
    _login(verb)
    inputs = verb.add_argument_group("an archive of inputs", "`build --offline` builds and tests from it.")
    _flag(inputs, "--inputs", "write all that a rebuild of --device needs, in place of its image")
    _flag(inputs, "--base-image REF", "the vendor's image, or its `docker save` file")
    _flag(inputs, "--model M", "another model for the smoke test")


def _matrix(verb: Parser) -> None:
    """Say what CI must build, and on which runners"""
    _flag(verb, "--device D...", "only these (default: all)")
    _flag(verb, "--repo REPO", "only devices whose inputs differ from their last release there")
    _flag(verb, "--since GITREF", "only devices whose inputs differ from that commit's")
    _flag(verb, "--format github|gitlab", "the CI service (default: github)", default="github")
    _login(verb)


def _devices(verb: Parser, required: bool = True) -> None:
    _flag(verb, "--device D...", "a name, glob or `all`; repeat it, or use commas", required=required)
    base = verb.add_mutually_exclusive_group()
    _flag(base, "--rehearse", "run the recipe on a stand-in for the vendor's base")
    _flag(base, "--base-image REF", "build on this image, or this `docker save` file")
    _flag(verb, "--vllm-source PATH|URL", "a tree, archive, wheel, URL or git+URL@REF")
    _flag(verb, "--platform P", "linux/amd64 or linux/arm64 (default: this machine's)")


def _locked(verb: Parser) -> None:
    _flag(
        verb,
        "--locked",
        "fail on a missing or stale lock (default in CI)",
        action=argparse.BooleanOptionalAction,
    )


def _testing(verb: Parser) -> None:
    group = verb.add_argument_group("smoke test", _PASSED_ON)
    _flag(group, "--model M", _MODEL, default="")
    _flag(group, "--checks FILE", "your own requests, with what each answer must hold")
    _flag(group, "--run COMMAND", "your own test program; it gets the live server in OPENAI_BASE_URL")
    _flag(group, "--require none|static|cpu|device", "fail below this evidence level")
    _flag(group, "--timeout S", "the seconds for which each server may run (default: 600)", type=_seconds)
    _flag(group, "--cards 0,1", "the cards to test on", type=_cards)
    _flag(group, "--keep", "keep the server's container")
    _report(group)
    _waiver(verb)
    verb.set_defaults(vllm_arguments=())


def _against(verb: Parser) -> None:
    group = verb.add_argument_group("comparison", "An image that is worse than the old one is not released.")
    _flag(group, "--against REF", "the old image, or `latest` for the device's last release")
    _prompts(group)
    _accepting(group)


def _prompts(where: Any) -> None:
    _flag(where, "--prompts FILE", "your own requests, in the OpenAI batch format")


def _accepting(where: Any) -> None:
    text = "accept an intended change that the comparison found; the evidence records the reason"
    _flag(where, "--accept-change NAME=REASON...", text, type=_accepted_change)


def _page(verb: Parser) -> None:
    _flag(verb, "--html FILE", "write the results as one page for people to read", type=Path)


def _pushing(verb: Parser) -> None:
    _flag(verb, "--candidate", "release nothing yet, whatever the evidence")
    for declare in (_releasing, _redistribution, _signing, _login):
        declare(verb)


def _sarif(verb: Parser) -> None:
    _flag(verb, "--sarif FILE", "write the scan's findings as SARIF", type=Path)


def _releasing(verb: Parser) -> None:
    _sarif(verb)
    _flag(verb, "--accept-evidence static|cpu", "release at this lower level; the evidence records it")
    _flag(verb, "--revision N", "the release's number (default: the next free one)", type=_revision)
    _flag(verb, "--forward-only", "never move an alias to an earlier release, even after a revert")


def _waiver(verb: Parser) -> None:
    text = "let the image go although it gave wrong answers in an earlier test; the evidence records this"
    _flag(verb, "--waive REASON", text, type=_reason)


def _login(verb: Parser) -> None:
    group = verb.add_argument_group("registry login", "Without these, Docker's own login is used.")
    _flag(group, "--username NAME", "the account")
    _flag(group, "--password-stdin", "read its password from standard input")


def _signing(verb: Parser) -> None:
    choice = verb.add_argument_group("signing with cosign").add_mutually_exclusive_group()
    _flag(choice, "--sign-key KEY", "a private key: a file, env://VARIABLE or a KMS address")
    _flag(choice, "--sign-keyless", "sign as the CI job, in Sigstore's public log")


def _trust(verb: Parser) -> None:
    group = verb.add_argument_group("checking signatures", "With one of these, only what is signed counts.")
    choice = group.add_mutually_exclusive_group()
    _flag(choice, "--key KEY", "the signer's public key")
    _flag(choice, "--identity ID", "the CI identity that signed; give --issuer too")
    _flag(group, "--issuer URL", "who vouched for that identity")


def _redistribution(verb: Parser) -> None:
    _flag(verb, "--allow-redistribution", "your licence for the vendor's base allows this")


def _report(where: Any) -> None:
    _flag(where, "--report FILE", "write the evidence as JSON", type=Path)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def _cards(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]{1,4}(, ?[0-9]{1,4})*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of card numbers, such as 0,1")
    cards = tuple(map(int, text.split(",")))
    if len(set(cards)) < len(cards):
        raise argparse.ArgumentTypeError(f"{text!r} names a card twice")
    return cards


def _port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 65536):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def _address(text: str) -> str:
    try:
        return str(ipaddress.ip_address("127.0.0.1" if text == "localhost" else text.strip("[]")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not an IP address, such as 0.0.0.0") from None


def _reason(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("say why the failure does not matter")
    return " ".join(text.split())


def _accepted_change(text: str) -> tuple[str, str]:
    name, _, reason = text.partition("=")
    if not (name.strip() and reason.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} must be a finding's name, then = and your reason")
    return name.strip(), " ".join(reason.split())


def _revision(text: str) -> int:
    number = text.removeprefix("r")
    if not (number.isascii() and number.isdecimal() and 0 < int(number) < 10**9):
        raise argparse.ArgumentTypeError(f"{text!r} is not a revision such as 3")
    return int(number)
