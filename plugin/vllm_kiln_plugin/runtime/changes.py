"""Records each attribute that a set changes, so that it can be undone, or put back over a vendor's change."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from .copies import Slot, bindings_of, stale_copies
from .errors import PatchError
from .targets import Target, check_signature, function_of, member_of

_ABSENT: Any = object()
# By the wrapper's id, not by a mark on it: functools.wraps would copy a mark to a vendor's wrapper.
_layers: dict[int, _Layer] = {}


class _Layer:
    """One wrapper around one function. Once retired it only forwards, since other code may still call it."""

    def __init__(self, original: Any, wrapper: Callable[..., Any]) -> None:
        self.original = original
        self.retired = False

        def call(*args: Any, **kwargs: Any) -> Any:
            if self.retired:
                return original(*args, **kwargs)
            return wrapper(original, *args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            result = call(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

        outer: Callable[..., Any] = call_async if inspect.iscoroutinefunction(original) else call
        self.function = functools.wraps(original)(outer)
        for name in ("cache_clear", "cache_info"):
            if hasattr(original, name):
                setattr(self.function, name, getattr(original, name))
        _layers[id(self.function)] = self


def _beneath_our_layers(member: Any) -> Iterator[Any]:
    function = function_of(member)
    yield function
    while id(function) in _layers:
        function = _layers[id(function)].original
        yield function


def _same_kind(owner: Any, name: str, member: Any, function: Any) -> Any:
    if isinstance(member, staticmethod | classmethod):
        return type(member)(function)
    if isinstance(member, property):
        return member.getter(function)
    if isinstance(member, functools.cached_property):
        cached = functools.cached_property(function)
        cached.__set_name__(owner, name)
        return cached
    # A callable that does not bind must not start to receive `self`.
    if isinstance(owner, type) and not hasattr(member, "__get__"):
        return staticmethod(function)
    return function


class _Change:
    def __init__(self, owner: Any, name: str, value: Any, wraps: bool, target: Target | None = None) -> None:
        self.owner = owner
        self.name = name
        self.value = value
        self.wraps = wraps
        self.target = target
        self.label = f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
        self.layer: _Layer | None = None
        self.copies: list[tuple[Slot, Any]] = []
        self.installed: Any = _ABSENT

    def _current(self) -> Any:
        try:
            return member_of(self.owner, self.name)
        except AttributeError:
            return _ABSENT

    def install(self) -> None:
        current = self._current()
        earlier = self.installed
        new = self.value
        layer = None
        if self.wraps:
            if not callable(function_of(current)) or isinstance(current, type):
                problem = "missing" if current is _ABSENT else "not a function"
                raise PatchError(f"{self.label} is {problem}")
            if self.target:
                check_signature(self.target, current)
            layer = _Layer(function_of(current), self.value)
            new = _same_kind(self.owner, self.name, current, layer.function)
        inherited = isinstance(self.owner, type) and self.name not in vars(self.owner)
        setattr(self.owner, self.name, new)
        self.previous = _ABSENT if inherited else current
        self.installed = new
        stale = stale_copies(self.owner, current, new)
        if self.layer:
            self.layer.retired = True
            stale += stale_copies(self.owner, earlier, current)
        self.layer = layer
        for names, key in stale:
            self.copies.append(((names, key), names[key]))
            names[key] = new

    def is_live(self) -> bool:
        current = self._current()
        ours = function_of(self.installed)
        if inspect.ismethod(ours) and current == ours:
            return True
        return any(function is ours for function in _beneath_our_layers(current))

    def undo(self) -> None:
        if self._current() is self.installed:
            if self.previous is _ABSENT:
                delattr(self.owner, self.name)
            else:
                setattr(self.owner, self.name, self.previous)
        for (names, key), before in reversed(self.copies):
            if names.get(key) is self.installed:
                names[key] = before
        if self.layer:
            self.layer.retired = True
            for _, (names, key) in bindings_of(self.layer.function):
                names[key] = self.layer.original


class Changes:
    """What an `on_import` function makes its changes through."""

    def __init__(self) -> None:
        self._made: list[_Change] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute of a module, class or object."""
        self._make(_Change(owner, name, value, wraps=False))

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any], target: Target | None = None) -> None:
        """Send calls of a function to `wrapper(original, *args, **kwargs)`, once however often this is called."""
        for change in self._made:
            is_same_attribute = change.owner is owner and change.name == name
            if is_same_attribute and change.wraps and change.value is wrapper:
                if not change.is_live():
                    change.install()
                return
        self._make(_Change(owner, name, wrapper, wraps=True, target=target))

    def _make(self, change: _Change) -> None:
        change.install()
        self._made.append(change)

    def _overwritten(self) -> list[_Change]:
        standing: list[_Change] = []
        for change in self._made:
            if not change.wraps:  # It replaces whatever this set did to that attribute before.
                standing = [
                    old for old in standing if old.owner is not change.owner or old.name != change.name
                ]
            standing.append(change)
        return [change for change in standing if not change.is_live()]

    def overwritten(self) -> list[str]:
        return [change.label for change in self._overwritten()]

    def restore(self) -> None:
        """Make again each change that other code has replaced or wrapped, on top of that code."""
        for change in self._overwritten():
            change.install()

    def undo(self) -> None:
        while self._made:
            self._made.pop().undo()
