"""Finds the copies of a function or class that `from x import y` left in other modules."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

Slot = tuple[dict[str, Any], str]
_OUR_PREFIX = "vllm_kiln_"


def _package(module_name: str) -> str:
    return module_name.partition(".")[0]


def _author(value: Any) -> str:
    # functools.wraps makes __module__ name the wrapped function's module; the globals do not lie.
    return str(getattr(value, "__globals__", {}).get("__name__") or getattr(value, "__module__", ""))


def bindings_of(value: object) -> Iterator[tuple[str, Slot]]:
    """Each global variable that is `value`, with the name of its module."""
    for module_name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and not module_name.startswith(_OUR_PREFIX):
            # Lazy modules import things when asked for an attribute, even for __dict__.
            names = object.__getattribute__(module, "__dict__")
            for key, bound in list(names.items()):
                if bound is value:
                    yield module_name, (names, key)


def stale_copies(owner: Any, old: Any, replacement: Any) -> list[Slot]:
    """The copies of `old`, an attribute of `owner`, that must change too. The replacement's module keeps its own."""
    if not isinstance(owner, ModuleType) or not callable(old):
        return []
    home = owner.__name__
    definer = str(getattr(old, "__module__", ""))
    defined_here = f"{definer}.".startswith(f"{home}.")
    if not defined_here and _package(definer) in (_package(home), *sys.stdlib_module_names):
        return []  # The owner has only a copy itself, so the change is meant for it alone.
    authors = {definer, _author(replacement)} - {home}
    foreign = {_package(author) for author in authors} - {_package(home)}
    return [slot for name, slot in bindings_of(old) if name not in authors and _package(name) not in foreign]
