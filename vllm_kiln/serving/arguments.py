"""What a server is told: the image's flags, the user's, the --config file, and the files that any of them name."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from vllm_kiln._util.masking import redact_arguments
from vllm_kiln._util.plugin import as_usage_errors, flag_value, serve_flags
from vllm_kiln.devices.schema import Spec
from vllm_kiln.devices.serve_arguments import FILE_FLAGS, configured_by, source_of
from vllm_kiln.errors import UsageError
from vllm_kiln.serving.model_source import require_readable

_FOLDER = "/etc/vllm-files"
_CONFIG = "/etc/vllm-config.yaml"


@dataclass(frozen=True)
class Arguments:
    given: tuple[str, ...] = field(repr=False)
    """For the container's command line. They have no key, and they name files as the container sees them."""
    configured: tuple[str, ...] = field(repr=False)
    """What the --config file says, as flags."""
    effective: tuple[str, ...] = field(repr=False)
    """All that vLLM is told, in rising precedence."""
    secrets: Mapping[str, str] = field(repr=False)
    """The keys that were given as flags, by their variables."""
    files: Mapping[str, Path]
    """What must be mounted, by its path in the container."""
    unread_config: str = ""
    """A --config file that only the image has."""


def read_arguments(spec: Spec, typed: Sequence[str]) -> Arguments:
    command, secrets = _without_secrets(typed)
    own_config = command.value("config")
    config = own_config or flag_value(spec.serve.args, "--config") or ""
    file = source_of(config, spec.files)
    is_mounted = bool(own_config) and file is None and os.path.isfile(config)
    if is_mounted:
        with as_usage_errors():
            serve_flags.read_config(config)  # It refuses what vLLM would.
        file = Path(config)
    configured = configured_by(file) if file else []
    redact_arguments(configured)  # This remembers the file's secrets, so that every log masks them.

    options = list(command.options)
    if is_mounted:  # A flag overrides the file, so it can name the copy of what the file names.
        for option in serve_flags.split(configured).options:
            if _local_path(option, spec) and not command.has(option.name):
                options.append(option)
    files = {}
    for place, option in enumerate(options):
        if path := _local_path(option, spec):
            target = _CONFIG if option.name == "config" else f"{_FOLDER}/{option.name}{path.suffix}"
            require_readable(path, spec.serve.user)
            files[target] = path.resolve()
            options[place] = serve_flags.Option((f"--{option.name}", target, *option.values[1:]))
    given = replace(command, options=tuple(options)).words()
    # The entrypoint lets the user's file override the image's flags, and those override the image's file.
    defaults = [*spec.serve.args, *configured] if own_config else [*configured, *spec.serve.args]
    unread = "" if file else config
    return Arguments(tuple(given), tuple(configured), (*defaults, *given), secrets, files, unread)


def _local_path(option: serve_flags.Option, spec: Spec) -> Path | None:
    """The file or folder on this machine that the flag names. Any other value is the image's, or is no path."""
    value = option.value or ""
    if option.name not in FILE_FLAGS or not value or source_of(value, spec.files):
        return None
    path = os.path.expanduser(value)
    # A bare word, such as `vllm` for --generation-config, is no folder's name.
    if os.path.isfile(path) or (os.path.isdir(path) and path.startswith(("/", "."))):
        return Path(path)
    if value.startswith(("./", "../", "~/")):
        raise UsageError(f"{option.flag} names {value}, and there is no such file.", "Correct the path.")
    return None


def _without_secrets(arguments: Sequence[str]) -> tuple[serve_flags.Command, dict[str, str]]:
    """Move keys from the command line, which every `ps` and log shows, into variables."""
    command = serve_flags.split(arguments)
    with as_usage_errors():
        command.refuse_joined()
    kept = []
    secrets: dict[str, str] = {}
    for option in command.options:
        variable = serve_flags.SECRET_VARIABLES.get(option.name)
        if not variable:
            kept.append(option)
        elif len(option.values) != 1 or not option.value or variable in secrets:
            raise UsageError(f"{option.flag} needs exactly one value here.", f"Give one, or set {variable}.")
        else:
            secrets[variable] = option.value
    return replace(command, options=tuple(kept)), secrets
