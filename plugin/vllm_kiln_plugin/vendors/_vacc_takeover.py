"""Replace a name in a module from the moment the module binds it, so that even its own top level calls ours."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from vllm_kiln_plugin.runtime import Changes


class Takeover:
    """An import finder and loader for one module."""

    def __init__(self, module_name: str, name: str, replacement: object, changes: Changes) -> None:
        self._module_name = module_name
        self._name = name
        self._replacement = replacement
        self._changes = changes
        self._loader: Any = None
        self.active = False

    def install(self) -> None:
        # Undoing the patch set switches the finder off.
        self._changes.set(self, "active", True)
        # Behind other import hooks, so that they wrap this loader and still run.
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        self.replace_if_bound()

    def replace_if_bound(self) -> None:
        module = sys.modules.get(self._module_name)
        if module and vars(module).get(self._name, self._replacement) is not self._replacement:
            self._changes.set(module, self._name, self._replacement)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._module_name or not self.active:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            self._loader = spec.loader
            spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> Any:
        return self._loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = self._loader
        module.__spec__.loader = self._loader
        code = self._loader.get_code(module.__name__)
        if code is None:  # A compiled extension.
            self._loader.exec_module(module)
        else:
            exec(code, vars(module), _TopLevel(vars(module), self))  # type: ignore[arg-type]
        self.replace_if_bound()


class _TopLevel:
    """A module's top level binds names in its locals. These pass them on to its globals, and tell the takeover."""

    def __init__(self, names: dict[str, Any], takeover: Takeover) -> None:
        self._names = names
        self._takeover = takeover

    def __getattr__(self, name: str) -> Any:
        return getattr(self._names, name)

    def __getitem__(self, name: str) -> Any:
        return self._names[name]

    def __delitem__(self, name: str) -> None:
        del self._names[name]

    def __iter__(self) -> Any:
        return iter(self._names)

    def __setitem__(self, name: str, value: object) -> None:
        self._names[name] = value
        self._takeover.replace_if_bound()
