"""The flags of `vllm serve` in device files: how they merge, and the files that they name."""

import posixpath
from collections.abc import Sequence
from pathlib import Path

from vllm_kiln._util.plugin import as_usage_errors, flag_value, serve_flags
from vllm_kiln.errors import suggestion

# The value of each of these flags may be a file or a folder.
FILE_FLAGS = (
    "chat-template",
    "config",
    "generation-config",
    "hf-config-path",
    "log-config-file",
    "reasoning-parser-plugin",
    "ssl-ca-certs",
    "ssl-certfile",
    "ssl-keyfile",
    "tokenizer",
    "tool-parser-plugin",
)


def merged(inherited: Sequence[str], own: Sequence[str]) -> list[str]:
    """A flag replaces the inherited one, however either is spelled. An empty list removes them all."""
    return serve_flags.split(own).over(inherited).words() if own else []


def without(arguments: Sequence[str], flag: str) -> list[str]:
    command = serve_flags.split(arguments)
    name = serve_flags.Option((flag,)).name
    if not command.has(name):
        hint = suggestion(flag, [option.flag for option in command.options])
        raise ValueError(f"{flag!r} is not inherited.{hint}")
    return command.without(name).words()


def source_of(path: str, files: dict[str, str]) -> Path | None:
    """The file on this machine that `[files]` copies to that path in the image."""
    for target, source in reversed(files.items()):
        if not source:
            continue
        is_folder = Path(source).is_dir()
        if target.endswith("/") and not is_folder:
            target += Path(source).name
        inside = posixpath.relpath(posixpath.join("/", path), target)
        file = Path(source, inside)
        if path.startswith("/") and not inside.startswith("..") and file.is_file():
            return file
    return None


def configured_in_image(arguments: Sequence[str], files: dict[str, str]) -> list[str]:
    """What the --config file of those arguments says, as flags, if the device puts that file in the image."""
    file = source_of(flag_value(arguments, "--config") or "", files)
    return configured_by(file) if file else []


def configured_by(file: Path) -> list[str]:
    with as_usage_errors():
        return [word for option in serve_flags.read_settings(str(file)) for word in option.words]
