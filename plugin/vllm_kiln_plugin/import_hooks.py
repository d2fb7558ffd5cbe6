"""Run code right after a module is imported, without importing it.

Every Python start in an image loads this file, so it imports only what the interpreter has already loaded.
"""

from __future__ import annotations

import sys
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_callbacks: dict[str, list[Callable[[ModuleType], None]]] = {}
_running: set[str] = set()
_searches: set[tuple[str, int]] = set()


def is_imported(module_name: str) -> bool:
    """Whether the module has run to its end."""
    return sys.modules.get(module_name) is not None and module_name not in _running


def when_imported(module_name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call `callback` once the module has run, or now if it already has. Its errors fail the import."""
    if is_imported(module_name):
        callback(sys.modules[module_name])
        return
    _callbacks.setdefault(module_name, []).append(callback)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def after_call(module_name: str, target: str, observer: Callable[..., None]) -> None:
    """Call `observer` with the arguments of `target`, a function or `Class.method`, whenever that returns."""

    def wrap(module: ModuleType) -> None:
        import functools

        class_name, _, name = target.rpartition(".")
        owner = vars(module).get(class_name) if class_name else module
        original = vars(owner).get(name) if owner is not None else None
        # Old modules live on as aliases of other things: from 0.11, LLMEngine is only a client of the core.
        if original is None or (class_name and owner.__module__ != module_name):
            return

        @functools.wraps(original)
        def observed(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            observer(*args, **kwargs)
            return result

        setattr(owner, name, observed)

    when_imported(module_name, wrap)


class _Finder:
    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Another hook that asks every finder in turn, as this one does, would ask this one again.
        search = (name, get_ident())
        if name not in _callbacks or search in _searches:
            return None
        _searches.add(search)
        try:
            return cls._ask_others(name, path, target)
        finally:
            _searches.discard(search)

    @classmethod
    def _ask_others(
        cls, name: str, path: Sequence[str] | None, target: ModuleType | None
    ) -> ModuleSpec | None:
        for finder in sys.meta_path:
            if finder is cls or not hasattr(finder, "find_spec"):
                continue
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _NotifyingLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _NotifyingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        _running.add(name)
        try:
            self._loader.exec_module(module)
        finally:
            _running.discard(name)
        # A failed callback stays registered, so that a second import cannot succeed without it.
        for callback in tuple(_callbacks.get(name, ())):
            callback(module)
        _callbacks.pop(name, None)
