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
    """With no `node`, the text cannot show what the name holds: it is compiled, computed or from elsewhere."""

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
        decorators = [
            ast.unparse(each).rpartition(".")[2] for each in node.decorator_list if node.name == name
        ]
        return node.name == name and {"overload", "setter", "deleter"}.isdisjoint(decorators)
    if isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        parts = (part for target in targets for part in getattr(target, "elts", [target]))
        return any(isinstance(part, ast.Name) and part.id == name for part in parts)
    return False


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
        if not files and any(any(path.parent.glob(f"{path.name}.{end}")) for end in ("so", "*.so", "pyc")):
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
        found: Found | None = None
        package = module if file.name == "__init__.py" else module.rpartition(".")[0]
        for node in _statements(body):
            if isinstance(node, ast.ImportFrom):
                origin = resolve_name("." * node.level + (node.module or ""), package)
                for alias in node.names:
                    wanted = names if alias.name == "*" else [alias.name, *names[1:]]
                    if (alias.asname or alias.name) in ("*", names[0]) and origin != module:
                        found = found or self._in_module(origin, wanted, hops + 1)
            elif isinstance(node, ast.Import):
                for alias in node.names:
                    if (alias.asname or alias.name.partition(".")[0]) == names[0]:
                        found = found or self._in_module(
                            alias.name if alias.asname else names[0], names[1:], hops + 1
                        )
        is_lazy = any(_defines(node, "__getattr__") for node in body)
        return found or (Found() if is_lazy else None)

    def _in_scope(
        self, module: str, file: Path, body: list[ast.stmt], prefix: str, names: list[str], hops: int
    ) -> Found | bool:
        """True if the scope defines the first name, but that lacks the rest."""
        nodes = [
            node for node in _statements(body) if isinstance(node, ast.stmt) and _defines(node, names[0])
        ]
        if not nodes:
            return False
        node, rest = nodes[-1], names[1:]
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
            if parts[-1] not in _EMPTY_BASES and (
                inherited := self._in_module(module, parts + rest, hops + 1)
            ):
                return inherited
        return Found() if hasattr(object, rest[0]) else True
