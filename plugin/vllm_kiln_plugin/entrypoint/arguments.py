"""Reads `vllm serve`'s command line well enough to put defaults beneath it, without importing vLLM."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from . import UsageError

_FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=|$)")
_SECRET_FLAGS = ("api-key", "hf-token")
_ALIASES = {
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
# vLLM accepts any unique prefix of a flag. These are the flags whose values are read or hidden here.
_SHORTEST_PREFIX = {
    "api-key": "ap",
    "gpu-memory-utilization": "gp",
    "hf-token": "hf-t",
    "host": "ho",
    "kv-cache-memory-bytes": "kv-cache-m",
    "pipeline-parallel-size": "pi",
    "port": "por",
    "ssl-certfile": "ssl-certf",
    "tensor-parallel-size": "te",
    "uds": "ud",
}


@dataclass(frozen=True)
class Option:
    """A flag and the words after it, as they were typed."""

    words: tuple[str, ...]

    @property
    def flag(self) -> str:
        return self.words[0].partition("=")[0]

    @property
    def name(self) -> str:
        """The same for every spelling of a flag, its negation included."""
        root = self.flag.partition(".")[0]
        if re.fullmatch(r"-O\d?", self.flag) and (root != "-O" or (self.value or "").isdigit()):
            return "optimization-level"
        name = _ALIASES.get(root) or root.lstrip("-").replace("_", "-").removeprefix("no-")
        for full, prefix in _SHORTEST_PREFIX.items():
            if name.startswith(prefix) and full.startswith(name):
                return full
        return name

    @property
    def keys(self) -> tuple[str, ...]:
        """The path into a JSON value that a dotted flag sets."""
        return tuple(self.flag.removesuffix("+").split(".")[1:])

    @property
    def value(self) -> str | None:
        _, equals, value = self.words[0].partition("=")
        return value if equals else next(iter(self.words[1:]), None)

    def masked(self) -> tuple[str, ...]:
        if self.name not in _SECRET_FLAGS:
            return self.words
        first = f"{self.flag}=***" if "=" in self.words[0] else self.flag
        return (first, *["***"] * (len(self.words) - 1))


@dataclass(frozen=True)
class Command:
    positional: tuple[str, ...]
    options: tuple[Option, ...]
    # vLLM reads the --config file itself, and puts it beneath the whole command line.
    configured: tuple[Option, ...] = ()

    def has(self, name: str) -> bool:
        return any(option.name == name for option in self.configured + self.options)

    def value(self, name: str) -> str | None:
        values = [option.value for option in self.configured + self.options if option.name == name]
        return values[-1] if values else None

    def number(self, name: str, default: int, minimum: int = 1) -> int:
        value = self.value(name)
        if value is None:
            return default
        if not value.strip().isdecimal() or int(value) < minimum:
            raise UsageError(f"--{name} needs a whole number of at least {minimum}, not {value!r}.")
        return int(value)

    def over(self, defaults: Sequence[str]) -> Command:
        """This command, plus each of `defaults` that it does not set itself."""
        kept = [left for default in _split(defaults)[1] for left in self._left_of(default)]
        return replace(self, options=(*kept, *self.options))

    def words(self, *, masked: bool = False) -> list[str]:
        groups = [option.masked() if masked else option.words for option in self.options]
        return [*self.positional, *(word for group in groups for word in group)]

    def _left_of(self, default: Option) -> Iterator[Option]:
        given = [option for option in self.configured + self.options if option.name == default.name]
        if not given:
            yield default
        elif all(option.keys for option in given):
            # vLLM joins dotted keys only where their flag is spelled alike, and never with a JSON value.
            root = given[-1].flag.partition(".")[0]
            for keys, value in _dotted(default):
                if not any(keys[: len(option.keys)] == option.keys[: len(keys)] for option in given):
                    yield Option((f"{'.'.join((root, *keys))}={value}",))


def parse(words: Sequence[str]) -> Command:
    positional, typed = _split(words)
    options: list[Option] = []
    configured: list[Option] = []
    for option in typed:
        if option.name not in ("model", "config"):
            options.append(option)
        elif not option.value:
            raise UsageError(f"{option.flag} needs a value.")
        elif option.name == "config":
            configured += _read_config(option.value)
            # vLLM silently ignores the spelling --config=FILE.
            options.append(Option(("--config", option.value, *_after_value(option))))
        elif positional or _after_value(option):
            raise UsageError("the model is given twice. Give it either first or with --model.")
        else:
            # Older releases refuse --model, and newer ones warn about it.
            positional = (option.value,)
    return Command(positional, tuple(options), tuple(configured))


def _after_value(option: Option) -> tuple[str, ...]:
    return option.words[1 if "=" in option.words[0] else 2 :]


def _split(words: Sequence[str]) -> tuple[tuple[str, ...], list[Option]]:
    groups: list[list[str]] = [[]]
    for word in words:
        if _FLAG.match(word):
            groups.append([])
        groups[-1].append(word)
    return tuple(groups[0]), [Option(tuple(group)) for group in groups[1:]]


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


def _read_config(path: str) -> list[Option]:
    import yaml

    try:
        with open(path, "rb") as file:
            config = yaml.safe_load(file)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Mount it into the container.") from error
    except yaml.YAMLError as error:
        # The parser's own message can quote the file, and the file can hold a key.
        mark = getattr(error, "problem_mark", None)
        raise UsageError(f"{path} is not valid YAML{f' at line {mark.line + 1}' if mark else ''}.") from error
    if not isinstance(config, dict):
        raise UsageError(f"{path} must map option names to values, as in `port: 8000`.")
    return [Option((f"--{key}", str(value))) for key, value in config.items()]
