"""A set of changes that applies whole or not at all."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, TypeVar

from ..import_hooks import is_imported, when_imported
from .changes import Changes
from .checkpoints import watch_vendors
from .errors import NotNeeded, PatchError, describe
from .index import id_of
from .stopping import stop
from .targets import Target, locate, parse_target
from .versions import installed_version, out_of_range

_Function = TypeVar("_Function", bound=Callable[..., Any])
_applied: list[PatchSet] = []


class PatchSet:
    """`state` is `armed`, `applied`, `not-needed` or `failed`, and `detail` says why."""

    def __init__(
        self,
        *,
        reason: str = "",
        remove_when: str = "",
        upstream: str = "",
        versions: Mapping[str, str] | None = None,
        processes: Sequence[str] = (),
    ) -> None:
        self.id = id_of(sys._getframe(1).f_globals.get("__file__") or "unnamed")
        self.reason = reason
        self.remove_when = remove_when
        self.upstream = upstream
        self.versions = dict(versions or {})
        self.processes = tuple(processes)
        self.state = "armed"
        self.detail = ""
        self._steps: list[tuple[Target, Callable[..., Any]]] = []
        self._needs: list[Target] = []
        self._changes = Changes()
        self._owners: list[object] = []
        self._applying = False

    def wrap(self, target: str, *, signature: str | None = None) -> Callable[[_Function], _Function]:
        """Send calls of `module:Class.method` to the decorated `function(original, *args, **kwargs)`."""
        return self._step(parse_target(target, "wrap", signature))

    def on_import(self, module: str, *, needs: Sequence[str] = ()) -> Callable[[_Function], _Function]:
        """Call the decorated `function(module, changes)`. `needs` names what it relies on."""
        self._needs += [parse_target(need, "needs") for need in needs]
        return self._step(parse_target(module, "on_import"))

    def _step(self, target: Target) -> Callable[[_Function], _Function]:
        def record(function: _Function) -> _Function:
            self._steps.append((target, function))
            return function

        return record

    @property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(target.module for target, _ in self._steps))

    def apply(self) -> None:
        """Import the targets and patch them, unless that is done. A failure is rolled back and raised."""
        if self.state == "applied":
            self._attempt(self._restore)
        elif self.is_in_range():
            self._attempt(self._import_targets)
            if self.state != "applied":  # Importing them applies a set that is armed in this process.
                self._attempt(self._patch)

    def undo(self) -> None:
        self._settle("armed", "undone")

    def is_in_range(self) -> bool:
        why_not = out_of_range(self.versions, installed_version)
        if why_not:
            self._settle("not-needed", why_not)
        return not why_not

    def _import_targets(self) -> None:
        for module in self.modules:
            importlib.import_module(module)

    def _attempt(self, action: Callable[[], None]) -> None:
        if self._applying:
            return
        self._applying = True
        try:
            action()
        except NotNeeded as reason:
            self._settle("not-needed", str(reason))
        except BaseException as error:
            self._settle("failed", describe(error))
            if not isinstance(error, Exception):
                raise
            raise PatchError(f"runtime patch {self.id} failed: {self.detail}") from error
        finally:
            self._applying = False

    def _patch(self) -> None:
        # Importing a needed module could have effects that the set has to prepare for, so it is left to the set.
        later = [need for need in self._needs if not self._check_need(need)]
        for target, function in self._steps:
            module = sys.modules[target.module]
            if target.kind == "wrap":
                owner, name = locate(target, module)
                self._changes.wrap(owner, name, function, target)
            else:
                function(module, self._changes)
        for need in later:
            self._check_need(need)
        self._owners = self._current_owners()
        self._settle("applied", "")
        watch_vendors()

    def _check_need(self, need: Target) -> bool:
        """False if its module has not run to its end, as when that is what imports the target."""
        module = sys.modules.get(need.module)
        is_running = getattr(getattr(module, "__spec__", None), "_initializing", False)
        if module is None or (is_running and need.module not in self.modules):
            return False
        if need.name:
            locate(need, module)
        return True

    def _current_owners(self) -> list[object]:
        owners = []
        for target, _ in self._steps:
            owner: object = sys.modules.get(target.module)
            for name in target.name.split(".")[:-1]:
                owner = getattr(owner, name, None)
            owners.append(owner)
        return owners

    def _restore(self) -> None:
        if absent := [module for module in self.modules if not is_imported(module)]:
            when_imported(absent[0], recheck)  # A vendor dropped it from sys.modules to have it run again.
        elif any(now is not then for now, then in zip(self._current_owners(), self._owners, strict=True)):
            self._changes.undo()
            self._patch()
        else:
            self._changes.restore()

    def _confirm(self) -> None:
        if lost := self._changes.overwritten():
            raise PatchError(f"another runtime patch also sets {', '.join(lost)}")

    def _settle(self, state: str, detail: str) -> None:
        if state != "applied":
            self._changes.undo()
            if self in _applied:
                _applied.remove(self)
        elif self not in _applied:
            _applied.append(self)
        self.state = state
        self.detail = detail


def recheck(_imported: ModuleType | None = None) -> None:
    """Put every applied set back on top of what a vendor has patched since. One that cannot be stops the process."""
    try:
        for patch in list(_applied):
            patch._attempt(patch._restore)
        for patch in list(_applied):
            patch._attempt(patch._confirm)
    except PatchError as error:
        stop(str(error))
