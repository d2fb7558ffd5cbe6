"""Run code right after a module is imported, without importing it.

Every Python start in an image loads this file, so it imports only what the interpreter already holds.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_callbacks: dict[str, list[Callable[[ModuleType], None]]] = {}
_running: set[str] = set()


def when_imported(module_name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call `callback` once the module has run, or now if it already has. Its errors fail the import."""
    module = sys.modules.get(module_name)
    if module is not None and module_name not in _running:
        callback(module)
        return
    _callbacks.setdefault(module_name, []).append(callback)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _callbacks:
            return None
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
