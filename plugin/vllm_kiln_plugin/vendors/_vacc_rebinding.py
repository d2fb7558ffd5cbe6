"""Carry the vendor's replacements of vLLM's functions and classes to earlier `from x import y` copies."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

Namespaces = dict[str, dict[str, Any]]
_DEFINITIONS = (type, FunctionType, type(functools.cache(len)))


@contextmanager
def rebinding_copies(vendor: str) -> Iterator[None]:
    before = {name: dict(names) for name, names in _namespaces().items()}
    yield
    now = _namespaces()
    for module, names in now.items():
        # The vendor's own copies are the originals that its replacements call.
        if _package(module) == vendor:
            continue
        for name, value in list(names.items()):
            # Not isinstance: that would wake lazy proxies.
            if not issubclass(type(value), _DEFINITIONS):
                continue
            if _package(getattr(value, "__module__", "")) != "vllm":
                continue
            is_copy = name == value.__name__ or before.get(module, {}).get(name) is value
            if is_copy and module != value.__module__:
                names[name] = _replacement(value, before, now, vendor)


def _replacement(value: Any, before: Namespaces, now: Namespaces, vendor: str) -> Any:
    """What took `value`'s place in the module that defines it, or in a package above that exports it."""
    holder = value.__module__
    name = value.__name__
    while holder:
        current = now.get(holder, {}).get(name, value)
        earlier = before.get(holder, {}).get(name)
        if current is not value and (earlier is value or (earlier is None and _author(current) == vendor)):
            return current
        holder = holder.rpartition(".")[0]
    return value


def _author(value: object) -> str:
    # functools.wraps copies __module__, but not the globals.
    return _package(getattr(value, "__globals__", {}).get("__name__") or getattr(value, "__module__", ""))


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _namespaces() -> Namespaces:
    return {
        name: object.__getattribute__(module, "__dict__")
        for name, module in list(sys.modules.items())
        if issubclass(type(module), ModuleType)
    }
