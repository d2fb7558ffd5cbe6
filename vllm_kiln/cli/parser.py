"""Read the command line. This imports nothing heavy, so that `--help` is instant."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from vllm_kiln._util.version import __version__
from vllm_kiln.cli.shared_flags import flag
from vllm_kiln.cli.verbs import BY_TASK, PATCH_ACTIONS, Declaration
from vllm_kiln.errors import UsageError, suggestion

_ABOUT = "Build, test and publish vLLM serving images. A device is the file that describes one image."
_EPILOG = """\
With no command, the command is build: `%(prog)s --device cpu`.
`%(prog)s COMMAND --help` lists the options of a command.

Exit codes:
  0    The command succeeded.
  2    An argument, a device file or a setting is wrong.
  3    Something is missing, such as the engine, a base image or the network.
  4    A build step, a patch or the audit failed.
  5    A test failed, or the new image is worse than the old one.
  6    Publishing was refused, or it failed.
  130  The command was interrupted."""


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
    declared = {name: declare for group in BY_TASK.values() for name, declare in group.items()}
    parser = Parser(program, epilog=_EPILOG)
    parser.add_argument("--version", action="version", version=f"vllm-kiln {__version__}")
    verbs = _add_commands(parser, "verb", declared, "images")
    _list_in_help(parser, _ABOUT, BY_TASK)
    patches = verbs["patches"]
    # An action's values replace the command's, so an --images on either side needs a name of its own.
    _add_commands(patches, "action", PATCH_ACTIONS, "more_images")
    _list_in_help(patches, f"{patches.description}.", {"Commands": PATCH_ACTIONS})
    return parser, verbs


def _add_commands(
    parent: Parser, kind: str, declared: Mapping[str, Declaration], images: str
) -> dict[str, Parser]:
    commands = {}
    group = parent.add_subparsers(
        dest=kind, prog=parent.prog, metavar="COMMAND", required=True, help=argparse.SUPPRESS
    )
    for name, declare in declared.items():
        command = group.add_parser(name, description=declare.__doc__, allow_abbrev=False)
        declare(command)
        about_images = "the folder of your own devices, each in NAME/device.toml"
        flag(command, "--images DIR...", about_images, dest=images, type=Path)
        commands[name] = command
    return commands


def _list_in_help(parser: Parser, about: str, groups: Mapping[str, Mapping[str, Declaration]]) -> None:
    """argparse can print commands only as one list, so the groups go into the description."""
    paragraphs = [about]
    for title, declared in groups.items():
        lines = [f"  {name:<10}{declare.__doc__}" for name, declare in declared.items()]
        paragraphs.append("\n".join([f"{title}:", *lines]))
    own_flags = parser.format_usage().partition(parser.prog)[2].strip()
    parser.usage = f"%(prog)s {own_flags} COMMAND ..."
    parser.description = "\n\n".join(paragraphs)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
