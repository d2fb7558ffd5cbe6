"""Reads what a patch file declares, without running it."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from .errors import DeclarationError
from .index import id_of, is_file
from .targets import ROLES, Target, parse_target

BUILT_IN_FOLDER = Path(__file__).parent.parent / "vendors"
_SET_ARGUMENTS: dict[str, type] = {
    "reason": str,
    "remove_when": str,
    "upstream": str,
    "versions": dict,
    "processes": list,
}
_STEP_ARGUMENTS: dict[str, dict[str, type]] = {
    "wrap": {"target": str, "signature": str},
    "on_import": {"module": str, "needs": list},
}


@dataclass(frozen=True)
class Declaration:
    id: str
    reason: str
    versions: dict[str, str]
    remove_when: str
    upstream: str
    processes: tuple[str, ...]
    targets: tuple[Target, ...]

    @property
    def modules(self) -> list[str]:
        """The modules whose import applies the set."""
        return list(dict.fromkeys(target.module for target in self.targets if target.kind != "needs"))

    @property
    def packages(self) -> list[str]:
        """The packages that a check has to read."""
        return list(dict.fromkeys([*(target.package for target in self.targets), *self.versions]))


def built_in_files() -> dict[str, Path]:
    return {id_of(path.name): path for path in sorted(BUILT_IN_FOLDER.glob("[!_]*.py"))}


def path_of(source: str) -> Path:
    """The file of a built-in id, or the given one."""
    if is_file(source):
        return Path(source)
    known = built_in_files()
    if source not in known:
        raise DeclarationError(
            f"no built-in runtime patch is called {source!r}. Use a .py file, or one of: {', '.join(known)}."
        )
    return known[source]


def read_declaration(path: Path) -> Declaration:
    try:
        return _declaration(id_of(path.name), ast.parse(path.read_bytes()))
    except OSError as error:
        raise DeclarationError(f"cannot read {path}: {error.strerror}. Check the patch's path.") from error
    except (SyntaxError, ValueError) as error:
        raise DeclarationError(f"{path} is not valid Python: {error}.".replace("<unknown>, ", "")) from error
    except DeclarationError as error:
        raise DeclarationError(f"{path}: {error}") from None


def _declaration(patch_id: str, tree: ast.Module) -> Declaration:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.-]*", patch_id):
        raise DeclarationError("the file's name is the patch's id. Use letters, digits, _ and - in it.")
    sets = _patch_sets(tree)
    if len(sets) != 1:
        raise DeclarationError(f"it needs one `patch = PatchSet(...)` at the top level, and has {len(sets)}.")
    variable, call = sets[0]
    given = _arguments(call, _SET_ARGUMENTS, positional=0)
    processes = tuple(given.get("processes", ()))
    versions = {package.replace("-", "_"): wanted for package, wanted in given.get("versions", {}).items()}
    for package, wanted in versions.items():
        try:
            SpecifierSet(wanted)
        except InvalidSpecifier:
            raise DeclarationError(f"{wanted!r} for {package} is not a range such as >=0.32,<0.33.") from None
    if unknown := [name for name in processes if name not in ROLES]:
        raise DeclarationError(f"{unknown[0]!r} is not a process. Choose from: {', '.join(ROLES)}.")
    return Declaration(
        id=patch_id,
        reason=given.get("reason", ""),
        versions=versions,
        remove_when=given.get("remove_when", ""),
        upstream=given.get("upstream", ""),
        processes=processes,
        targets=_targets(tree, variable),
    )


def _patch_sets(tree: ast.Module) -> list[tuple[str, ast.Call]]:
    """The variable and the call of each top-level `variable = PatchSet(...)`."""
    found = []
    for node in tree.body:
        if not isinstance(node, ast.Assign | ast.AnnAssign) or not isinstance(node.value, ast.Call):
            continue
        called = ast.unparse(node.value.func).rpartition(".")[2]
        if called == "PatchSet":
            variable = node.targets[0] if isinstance(node, ast.Assign) else node.target
            found.append((ast.unparse(variable), node.value))
    return found


def _targets(tree: ast.Module, variable: str) -> tuple[Target, ...]:
    kinds = {f"{variable}.{kind}": kind for kind in _STEP_ARGUMENTS}
    calls = [
        node for node in ast.walk(tree) if isinstance(node, ast.Call) and ast.unparse(node.func) in kinds
    ]
    decorators = [decorator for node in tree.body for decorator in getattr(node, "decorator_list", ())]
    targets: list[Target] = []
    for call in sorted(calls, key=lambda call: call.lineno):
        kind = kinds[ast.unparse(call.func)]
        if call not in decorators:
            raise DeclarationError(
                f"line {call.lineno}: {variable}.{kind} must decorate a top-level function."
            )
        given = _arguments(call, _STEP_ARGUMENTS[kind], positional=1)
        text = given.get("target") or given.get("module", "")
        targets.append(parse_target(text, kind, given.get("signature")))
        targets += [parse_target(need, "needs") for need in given.get("needs", ())]
    if not targets:
        raise DeclarationError(
            f"it changes nothing. Add a @{variable}.wrap or @{variable}.on_import function."
        )
    return tuple(targets)


def _arguments(call: ast.Call, types: dict[str, type], positional: int) -> dict[str, Any]:
    where = f"line {call.lineno}: {ast.unparse(call.func)}"
    nodes = dict(zip(types, call.args, strict=False))
    for keyword in call.keywords:
        nodes[keyword.arg or "**"] = keyword.value
    if len(call.args) > positional or not nodes.keys() <= types.keys():
        raise DeclarationError(f"{where} takes only these keywords: {', '.join(list(types)[positional:])}.")
    given = {}
    for name, node in nodes.items():
        try:
            value = ast.literal_eval(node)
        except (TypeError, ValueError):
            raise DeclarationError(
                f"{where}: write `{name}` as a literal, so that it can be read as text."
            ) from None
        if isinstance(value, tuple):
            value = list(value)
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        if not isinstance(value, types[name]) or not all(isinstance(part, str) for part in parts):
            wanted = "a string" if types[name] is str else f"a {types[name].__name__} of strings"
            raise DeclarationError(f"{where}: `{name}` must be {wanted}.")
        given[name] = value
    return given
