"""YAML in which a string is a string to every reader."""

import re
from typing import Any

import yaml

# Readers disagree about the rest: `1e3`, `0o7` and `y` are text to PyYAML, but not to Go's parsers.
_PLAIN = re.compile(r"(--|/)?[A-Za-z][\w./-]+", re.ASCII)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _string(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, None if _PLAIN.fullmatch(text) else '"')


_Dumper.add_representer(str, _string)


def dump(*documents: dict[str, Any]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)


def literal(text: object) -> str:
    """Compose expands `$NAME`, and Kubernetes `$(NAME)`. Both read `$$` as one dollar sign."""
    return str(text).replace("$", "$$")


def present(mapping: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value}
