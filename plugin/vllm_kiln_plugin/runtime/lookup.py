"""Finds a target in a package's source files, following imports and base classes."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import resolve_name
from pathlib import Path

from ..source_patches.hunks import decode
from ..source_patches.syntax import definitions
from .targets import written_signature

_MAX_HOPS = 20  # Imports can go in a circle.
_EMPTY_BASES = ("object", "ABC", "Generic", "Protocol")


@dataclass(frozen=True)
class Found:
    """With no `node`, the text cannot show what the name is: it is compiled, computed or from elsewhere."""

    file: Path | None = None
    name: str = ""
    node: ast.stmt | None = None

    @property
    def signature(self) -> str | None:
        if isinstance(self.node, ast.FunctionDef | ast.AsyncFunctionDef):
            return written_signature(self.node.args)
        return None

    def code(self) -> list[str]:
        """Its definition in one layout, without comments."""
        if self.node is None:
            return []
        return "".join(definitions(ast.unparse(self.node)).values()).splitlines()


def _statements(body: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """A scope's statements, with those under `if`, `try` and `with`."""
    for node in body:
        yield node
        if not isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            for field in ("body", "handlers", "orelse", "finalbody"):
                yield from _statements(getattr(node, field, ()))


def _defines(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
        if node.name != name:
            return False
        decorators = [ast.unparse(decorator).rpartition(".")[2] for decorator in node.decorator_list]
        return {"overload", "setter", "deleter"}.isdisjoint(decorators)
    if isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        parts = (part for target in targets for part in getattr(target, "elts", [target]))
        return any(isinstance(part, ast.Name) and part.id == name for part in parts)
    return False


def _is_compiled(module: Path) -> bool:
    return any(any(module.parent.glob(f"{module.name}.{end}")) for end in ("so", "*.so", "pyc"))


def _imports_of(
    module: str, file: Path, body: list[ast.stmt], names: list[str]
) -> Iterator[tuple[str, list[str]]]:
    """For each import that may bind the first of `names`: the module to look in, and the names to look for."""
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    for node in _statements(body):
        if isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), package)
            if origin == module:
                continue
            for alias in node.names:
                if alias.name == "*":
                    yield origin, names
                elif (alias.asname or alias.name) == names[0]:
                    yield origin, [alias.name, *names[1:]]
        elif isinstance(node, ast.Import):
            for alias in node.names:
                # `import a.b` binds `a`, but `import a.b as c` binds `a.b`.
                imported = alias.name if alias.asname else alias.name.partition(".")[0]
                if (alias.asname or imported) == names[0]:
                    yield imported, names[1:]


class Sources:
    def __init__(self, folders: Mapping[str, Path]) -> None:
        self._folders = folders
        self._parsed: dict[Path, list[ast.stmt] | None] = {}

    def find(self, module: str, name: str) -> Found | None:
        return self._in_module(module, name.split(".") if name else [], 0)

    def _in_module(self, module: str, names: list[str], hops: int) -> Found | None:
        package, *inner = module.split(".")
        if package not in self._folders:
            return Found()
        if hops > _MAX_HOPS:
            return None
        path = self._folders[package].joinpath(*inner)
        files = [file for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file()]
        if not files and _is_compiled(path):
            return Found()
        if not names:
            return Found() if files or path.is_dir() else None
        found = self._in_file(module, files[0], names, hops) if files else None
        if (found is None or found.node is None) and path.is_dir():
            return self._in_module(f"{module}.{names[0]}", names[1:], hops + 1) or found
        return found

    def _body(self, file: Path) -> list[ast.stmt] | None:
        if file not in self._parsed:
            self._parsed[file] = None
            with warnings.catch_warnings(), suppress(SyntaxError, ValueError):
                warnings.simplefilter("ignore")
                self._parsed[file] = ast.parse(decode(file.read_bytes())).body
        return self._parsed[file]

    def _in_file(self, module: str, file: Path, names: list[str], hops: int) -> Found | None:
        body = self._body(file)
        if body is None:  # It may be written for a later Python than this one.
            return Found()
        if defined := self._in_scope(module, file, body, "", names, hops):
            return defined if isinstance(defined, Found) else None
        for origin, wanted in _imports_of(module, file, body, names):
            if found := self._in_module(origin, wanted, hops + 1):
                return found
        is_lazy = any(_defines(node, "__getattr__") for node in body)
        return Found() if is_lazy else None

    def _in_scope(
        self, module: str, file: Path, body: list[ast.stmt], prefix: str, names: list[str], hops: int
    ) -> Found | bool:
        """False if the scope does not define the first name. True if it does, but the other names are not in it."""
        nodes = [
            node for node in _statements(body) if isinstance(node, ast.stmt) and _defines(node, names[0])
        ]
        if not nodes:
            return False
        node = nodes[-1]
        rest = names[1:]
        if not rest:
            return Found(file, prefix + names[0], node)
        if not isinstance(node, ast.ClassDef):
            return Found()
        if found := self._in_scope(module, file, node.body, f"{prefix}{node.name}.", rest, hops):
            return found
        if rest[0].startswith("__") and node.decorator_list:  # A dataclass writes its own.
            return Found()
        for base in node.bases:
            parts = ast.unparse(base).partition("[")[0].split(".")
            if parts[-1] in _EMPTY_BASES:
                continue
            if inherited := self._in_module(module, parts + rest, hops + 1):
                return inherited
        return Found() if hasattr(object, rest[0]) else True
