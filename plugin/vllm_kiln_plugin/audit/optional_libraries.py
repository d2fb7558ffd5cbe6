"""Tells the shared libraries that a package needs from those that it can do without, by reading its code.

Wheels carry libraries for back ends that may be absent, as numba does for TBB.
"""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from .readings import Readings

_TAGGED_SUFFIXES = tuple(suffix for suffix in EXTENSION_SUFFIXES if suffix != ".so")
_TEST_FOLDERS = {"test", "tests"}


def is_optional(library: str, sources: Sequence[tuple[str, str]], readings: Readings) -> bool:
    """`sources` are the package's Python files, each with its name in the package's RECORD and its path."""
    file_name = os.path.basename(library)
    module = file_name.partition(".")[0]
    find_uses = partial(_uses_in_file, module=module, file_name=file_name)
    uses: list[bool] = []
    for name, path in sources:
        if _TEST_FOLDERS.isdisjoint(name.split("/")):
            uses += readings.of(path, find_uses, f"uses of {file_name} in Python {sys.version}") or []
    if uses:
        return all(uses)
    # An extension module is there to be imported. Any other library is picked from several at run time.
    return not file_name.endswith(_TAGGED_SUFFIXES)


def _uses_in_file(path: str, module: str, file_name: str) -> list[bool] | None:
    try:
        code = Path(path).read_bytes()
        if os.fsencode(module) not in code:
            return []
        return list(_uses(ast.parse(code), module, file_name, is_guarded=False))
    except (OSError, SyntaxError, ValueError):
        return None


def _uses(node: ast.AST, module: str, file_name: str, *, is_guarded: bool) -> Iterator[bool]:
    """For each place that names the library: whether the code goes on if it cannot be loaded."""
    if _names(node, module, file_name):
        yield is_guarded
    survivable = _survivable_statements(node)
    for child in ast.iter_child_nodes(node):
        yield from _uses(child, module, file_name, is_guarded=is_guarded or child in survivable)


def _names(node: ast.AST, module: str, file_name: str) -> bool:
    if isinstance(node, ast.Import | ast.ImportFrom):
        imported = [alias.name for alias in node.names]
        imported.append(getattr(node, "module", None) or "")
        return any(name.rpartition(".")[2] == module for name in imported)
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return os.path.basename(node.value) == file_name
    return False


def _survivable_statements(node: ast.AST) -> list[ast.stmt]:
    if isinstance(node, ast.Try):
        # A handler that raises only explains the failure.
        goes_on = any(not isinstance(handler.body[-1], ast.Raise) for handler in node.handlers)
        return node.body if goes_on else []
    if isinstance(node, ast.With):
        suppresses = any("suppress(" in ast.unparse(item.context_expr) for item in node.items)
        return node.body if suppresses else []
    if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
        return node.body
    return []
