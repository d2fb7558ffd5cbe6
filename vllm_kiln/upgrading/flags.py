"""The flags of `vllm serve` that one release has and another lacks, read from their source as text."""

import ast
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from vllm_kiln._util.plugin import serve_flags
from vllm_kiln._util.tables import Record

_ENGINE_FLAGS = "engine/arg_utils.py"
_SERVER_FLAGS = "entrypoints/**/cli_args.py"
# Every release has this one. The older ones declare it among the flags of their other commands.
_ALWAYS = {"config"}


class RemovedFlag(Record):
    flag: str
    used: bool
    """The device, or this run's command line, passes it."""


def removed_flags(old: Path, new: Path, arguments: Sequence[str]) -> list[RemovedFlag] | None:
    """`old` and `new` are vLLM's package. None if either does not declare its flags where they are looked for."""
    before = _declared(old)
    after = _declared(new)
    if before is None or after is None:
        return None
    passed = {option.name for option in serve_flags.split(arguments).options}
    abbreviations = tuple(passed - before - after)
    return [
        RemovedFlag(flag=f"--{name}", used=name in passed or name.startswith(abbreviations))
        for name in sorted(before - after)
    ]


def _declared(package: Path) -> set[str] | None:
    names = set(_ALWAYS)
    for pattern in (_ENGINE_FLAGS, _SERVER_FLAGS):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Python would print some about the code that is read.
                modules = [ast.parse(file.read_bytes()) for file in package.glob(pattern)]
        except (SyntaxError, ValueError):
            return None
        found = [name for module in modules for name in _names_in(module)]
        if not found:
            return None
        names |= {name.replace("_", "-").removeprefix("no-") for name in found}
    return names


def _names_in(module: ast.Module) -> Iterator[str]:
    for node in ast.walk(module):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "add_argument":
            words = (str(word.value) for word in node.args if isinstance(word, ast.Constant))
            yield from (word[2:] for word in words if word.startswith("--"))
        elif isinstance(node, ast.ClassDef) and node.name.endswith("Args") and "Engine" not in node.name:
            # Each field of the server's settings is a flag. The engine's have fields that are none.
            yield from (ast.unparse(field.target) for field in node.body if isinstance(field, ast.AnnAssign))
