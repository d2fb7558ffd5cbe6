"""Reads the arguments of `vllm serve` as vLLM does, without importing it. The tool on the host uses it too."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

SECRET_VARIABLES = {"api-key": "VLLM_API_KEY", "hf-token": "HF_TOKEN"}
# With this variable set to 1, the entrypoint starts no server that has no API key.
KEY_REQUIRED = "KILN_REQUIRE_API_KEY"
SHORT_FLAGS = {
    "-ac": "attention-config",
    "-asc": "api-server-count",
    "-cc": "compilation-config",
    "-dc": "diffusion-config",
    "-dcp": "decode-context-parallel-size",
    "-dp": "data-parallel-size",
    "-dpa": "data-parallel-address",
    "-dpb": "data-parallel-backend",
    "-dpe": "data-parallel-external-lb",
    "-dph": "data-parallel-hybrid-lb",
    "-dpl": "data-parallel-size-local",
    "-dpm": "data-parallel-multi-port-external-lb",
    "-dpn": "data-parallel-rank",
    "-dpp": "data-parallel-rpc-port",
    "-dpr": "data-parallel-start-rank",
    "-ep": "enable-expert-parallel",
    "-h": "help",
    "-n": "nnodes",
    "-O": "compilation-config",
    "-pcp": "prefill-context-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-q": "quantization",
    "-r": "node-rank",
    "-sc": "speculative-config",
    "-tp": "tensor-parallel-size",
}
# vLLM accepts any unique prefix of a flag. Every flag whose value we read or hide must be listed here.
SHORTEST_PREFIX = {
    "api-key": "ap",
    "chat-template": "chat-template",
    "config": "config",
    "config-format": "config-",
    "data-parallel-backend": "data-parallel-b",
    "data-parallel-size": "data-parallel-size",
    "data-parallel-size-local": "data-parallel-size-",
    "device-memory-utilization": "device-m",
    "distributed-executor-backend": "dist",
    "gpu-memory-utilization": "gp",
    "help": "hel",
    "hf-config-path": "hf-c",
    "hf-token": "hf-t",
    "host": "ho",
    "kv-cache-memory-bytes": "kv-cache-mem",
    "load-format": "loa",
    "model": "model",
    "nnodes": "nn",
    "pipeline-parallel-size": "pi",
    "port": "por",
    "revision": "rev",
    "served-model-name": "ser",
    "skip-tokenizer-init": "skip-t",
    "ssl-certfile": "ssl-certf",
    "ssl-keyfile": "ssl-k",
    "tensor-parallel-size": "te",
    "tokenizer": "tokenizer",
    "tokenizer-revision": "tokenizer-r",
    "trust-remote-code": "trust-rem",
    "uds": "ud",
}
_OPPOSITES = {"enable": "disable", "disable": "enable"}
_SYNONYMS = {"device-memory-utilization": "gpu-memory-utilization"}
_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(?=[\s=]|$)|--[A-Za-z][^\s=]*(?==|$)")
# The value of one of these is free text, which may itself begin with a dash.
_TAKE_TEXT = ("api-key", "chat-template", "served-model-name")


class FlagError(Exception):
    """vLLM would refuse the arguments, or misread them. The message gives the cause and the remedy."""

    exit_code = 2


@dataclass(frozen=True)
class Option:
    """A flag and the words after it, as they were typed."""

    words: tuple[str, ...]

    @property
    def flag(self) -> str:
        return re.split(r"[\s=]", self.words[0], maxsplit=1)[0]

    @property
    def name(self) -> str:
        """The same for every spelling of a flag, its negation included."""
        root = self.flag.partition(".")[0]
        if re.fullmatch(r"-O\d?", self.flag) and (root != "-O" or (self.value or "").isdigit()):
            return "optimization-level"
        if not root.startswith("--"):
            fitting = [short for short in SHORT_FLAGS if short.startswith(root)]
            return SHORT_FLAGS.get(fitting[0] if len(fitting) == 1 else root, root)
        name = root[2:].replace("_", "-").removeprefix("no-")
        for full, prefix in SHORTEST_PREFIX.items():
            if name.startswith(prefix) and full.startswith(name):
                return _SYNONYMS.get(full, full)
        return name

    @property
    def keys(self) -> tuple[str, ...]:
        """The path into a JSON value that a dotted flag sets."""
        return tuple(self.flag.removesuffix("+").split(".")[1:])

    @property
    def values(self) -> tuple[str, ...]:
        attached = self.words[0][len(self.flag) :]
        return (attached[1:], *self.words[1:]) if attached else self.words[1:]

    @property
    def value(self) -> str | None:
        return next(iter(self.values), None)

    @property
    def is_joined(self) -> bool:
        """Whether a space, in the same word, stands between the flag and its value."""
        return self.words[0][len(self.flag) :][:1].isspace()

    def masked(self, mask: str) -> tuple[str, ...]:
        first, *others = self.words
        if first != self.flag:  # The value is attached, after one separating character.
            first = first[: len(self.flag) + 1] + mask
        return (first, *(mask for _ in others))

    def sets(self, other: Option) -> bool:
        """Whether this is the same flag. No flag that takes JSON is the start of another."""
        takes_json = bool(self.keys) or (self.value or "").startswith("{")
        return other.name in (self.name, opposite(self.name)) or (
            takes_json and other.name.startswith(self.name)
        )


@dataclass(frozen=True)
class Command:
    positional: tuple[str, ...]
    options: tuple[Option, ...]
    # vLLM reads the --config file itself, and lets the whole command line override it.
    configured: tuple[Option, ...] = ()

    @property
    def model(self) -> str | None:
        return self.positional[0] if self.positional else self.value("model")

    @property
    def workers_per_replica(self) -> int:
        return self.number("tensor-parallel-size", 1) * self.number("pipeline-parallel-size", 1)

    @property
    def workers(self) -> int:
        """How many run on this machine."""
        replicas = self.number("data-parallel-size-local", 0, 0) or self.number("data-parallel-size", 1)
        return replicas * self.workers_per_replica

    @property
    def loads_elsewhere(self) -> bool:
        """Whether the workers may all be on other machines."""
        backends = (self.value("distributed-executor-backend"), self.value("data-parallel-backend"))
        return "ray" in backends or self.value("data-parallel-size-local") == "0"

    def last(self, name: str) -> Option | None:
        """Of the options with this name, the one that vLLM uses."""
        for option in reversed(self.configured + self.options):
            if option.name == name:
                return option
        return None

    def has(self, name: str) -> bool:
        return self.last(name) is not None

    def is_on(self, name: str) -> bool:
        for option in reversed(self.configured + self.options):
            if option.name in (name, opposite(name)):
                is_negated = option.flag.startswith(("--no-", "--no_"))
                return (option.name == name) != is_negated
        return False

    def value(self, name: str) -> str | None:
        option = self.last(name)
        return option.value if option else None

    def number(self, name: str, default: int, minimum: int = 1) -> int:
        if not self.has(name):
            return default
        value = self.value(name) or ""
        if not re.fullmatch(r"\s*\+?\d{1,5}\s*", value) or not minimum <= int(value) <= 65535:
            raise FlagError(f"--{name} needs a whole number from {minimum} to 65535, not {value!r}.")
        return int(value)

    def over(self, defaults: Sequence[str]) -> Command:
        """This command, plus each of `defaults` that it does not set itself."""
        kept: list[Option] = []
        for default in split(defaults).options:
            kept += self._unset_parts(default)
        return replace(self, options=(*kept, *self.options))

    def without(self, name: str) -> Command:
        return replace(self, options=tuple(option for option in self.options if option.name != name))

    def overridden(self, name: str, value: str) -> Command:
        return replace(self, options=(*self.options, Option((f"--{name}", value))))

    def words(self) -> list[str]:
        return [*self.positional, *(word for option in self.options for word in option.words)]

    def refuse_joined(self) -> None:
        # No message quotes a value, which may be a key.
        for option in self.options:
            if option.is_joined:
                raise FlagError(
                    f"{option.flag} and what follows it are one argument, with a space inside. "
                    f'Split them into separate arguments, as in ["{option.flag}", "VALUE"].'
                )

    def _unset_parts(self, default: Option) -> Iterator[Option]:
        """The default if this command lacks its flag, or else those of its JSON keys that the command lacks."""
        given = [option for option in self.configured + self.options if option.sets(default)]
        if not given:
            yield default
        elif all(option.keys for option in given):
            # vLLM joins dotted keys only where their flag is spelled alike, and never with a JSON value.
            root = given[-1].flag.partition(".")[0]
            for keys, value in _dotted(default):
                if not any(keys[: len(option.keys)] == option.keys[: len(keys)] for option in given):
                    flag = ".".join((root, *keys))
                    yield Option((f"{flag}={value}",))


def opposite(name: str) -> str:
    """Newer releases take --disable-X for --no-enable-X, and the other way round. Any other name stays."""
    verb, _, subject = name.partition("-")
    return f"{_OPPOSITES[verb]}-{subject}" if verb in _OPPOSITES else name


def split(words: Sequence[str]) -> Command:
    """Group the words by flag. This opens no file, and refuses nothing."""
    groups: list[list[str]] = [[]]
    for word in words:
        follows_a_flag = len(groups) > 1
        if _FLAG.match(word) and not (follows_a_flag and _is_text_of(groups[-1], word)):
            groups.append([])
        groups[-1].append(word)
    positional, *flagged = groups
    return Command(tuple(positional), tuple(Option(tuple(group)) for group in flagged))


def _is_text_of(group: list[str], word: str) -> bool:
    """Whether `word`, although it looks like a flag, is the value that the flag in `group` still lacks."""
    before = Option(tuple(group))
    option = Option((word,))
    is_no_flag = option.is_joined or option.name.startswith("-")
    return is_no_flag and before.name in _TAKE_TEXT and not before.values


def parse(words: Sequence[str]) -> Command:
    """The command in a form that every release takes, with its --config file read."""
    typed = split(words)
    typed.refuse_joined()
    positional = typed.positional
    options = []
    configured = []
    for option in typed.options:
        if option.name not in ("model", "config"):
            options.append(option)
        elif not option.value:
            raise FlagError(f"{option.flag} needs a value.")
        elif option.name == "config":
            configured += read_config(option.value)
            # vLLM silently ignores the spelling --config=FILE.
            options.append(Option(("--config", *option.values)))
        elif positional or len(option.values) > 1:
            raise FlagError("The model is given twice. Give it either first or with --model.")
        else:
            # Older releases refuse --model, and newer ones warn about it.
            positional = (option.value,)
    return Command(positional, tuple(options), tuple(configured))


def parse_over(words: Sequence[str], defaults: Sequence[str]) -> Command:
    """With the `defaults` that it does not set itself. Those may name a --config file or a model too."""
    command = parse(words)
    if command.model:
        defaults = split(defaults).without("model").words()
    return parse(command.over(defaults).words())


def read_config(path: str) -> list[Option]:
    if not path.endswith((".yaml", ".yml")):
        raise FlagError(f"vLLM reads a --config file only if its name ends in .yaml or .yml. Rename {path}.")
    return read_settings(path)


def read_settings(path: str) -> list[Option]:
    import yaml

    try:
        with open(path, "rb") as file:
            config = yaml.safe_load(file)
    except OSError as error:
        raise FlagError(f"Cannot read {path}: {error.strerror}. Mount it into the container.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # The parser's own message can quote the file, and the file can contain a key.
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise FlagError(f"{path} is not valid YAML{where}.") from None
    if not isinstance(config, dict):
        raise FlagError(f"{path} must map option names to values, as in `port: 8000`.")
    return [_configured(key, value) for key, value in config.items() if value != []]


def _configured(key: object, value: object) -> Option:
    if isinstance(value, bool):
        return Option((f"--{key}" if value else f"--no-{key}",))
    if isinstance(value, dict):
        return Option((f"--{key}", json.dumps(value, default=str, skipkeys=True)))
    if isinstance(value, list):
        return Option((f"--{key}", *map(str, value)))
    return Option((f"--{key}", str(value)))


def _dotted(option: Option) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each value that an option sets, with its path."""

    def leaves(keys: tuple[str, ...], value: Any) -> Iterator[tuple[tuple[str, ...], str]]:
        if isinstance(value, dict) and not any("." in key for key in value):
            for key, inner in value.items():
                yield from leaves((*keys, key), inner)
        else:
            yield keys, json.dumps(value)

    text = option.value or ""
    try:
        value = text.split(",") if option.flag.endswith("+") else json.loads(text)
    except ValueError:
        yield option.keys, text
    else:
        yield from leaves(option.keys, value)
