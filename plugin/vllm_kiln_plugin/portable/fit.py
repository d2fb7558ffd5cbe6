"""Compares the adapters with a release of vLLM, which it only reads. It imports neither torch nor vLLM."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..runtime.lookup import Sources
from ..runtime.targets import parse_target
from .eras import BYPASSED_OPERATORS, ERAS, Era

_PORTABLE = Path(__file__).parent
_CALL = re.compile(r"(?<![\w.])(?:torch\.ops\._C\w*|(?:cpu_)?ops)\.(\w+)\(")
_IMPORT = re.compile(r"from vllm\._(?:cpu|custom)_ops import (\([^)]*\)|.*)")
_DEFINITION = re.compile(r'(?:^def |")(\w+)\(', re.MULTILINE)  # A function, or an operator's schema.


@dataclass(frozen=True)
class Fit:
    era: Era
    problems: list[str]


def nearest_era(vllm: Path) -> Fit:
    """The first era that fits the package in this folder, or else the one with the smallest share of problems."""
    sources = Sources({"vllm": vllm})
    misfits = []
    for era in ERAS:
        verdicts = [*_needs(era, sources), *_replacements(era, sources)]
        fit = Fit(era, [problem for problem in verdicts if problem])
        if not fit.problems:
            return fit
        misfits.append((len(fit.problems) / len(verdicts), fit))
    _, nearest = min(misfits, key=lambda misfit: misfit[0])
    return nearest


def _needs(era: Era, sources: Sources) -> Iterator[str]:
    """One verdict for each of the era's needs. It is empty if the need is met."""
    for need in era.needs:
        choices = (need,) if isinstance(need, str) else need
        verdicts = [_judge(text, sources) for text in choices]
        yield verdicts[0] if all(verdicts) else ""


def _judge(text: str, sources: Sources) -> str:
    target = parse_target(text, "needs")
    found = sources.find(target.module, target.name)
    if found is None:
        return f"{target} is missing"
    if target.signature and found.signature and found.signature != target.signature:
        return f"{target} has the signature {found.signature}, not {target.signature}"
    return ""


def _replacements(era: Era, sources: Sources) -> Iterator[str]:
    for ours, module in era.replaces.items():
        for node in ast.parse((_PORTABLE / "adapters" / f"{ours}.py").read_bytes()).body:
            if isinstance(node, ast.FunctionDef) and not node.name.startswith("_"):
                yield _compare(node, module, sources)


def _compare(ours: ast.FunctionDef, module: str, sources: Sources) -> str:
    """Arguments are passed by name, so their order is free, and vLLM may lack those that have a default."""
    found = sources.find(module, ours.name)
    if found is None:
        return f"{module}:{ours.name} is missing"
    if found.signature is None:
        return ""
    given = re.findall(r"\w+", found.signature)
    known = [argument.arg for argument in ours.args.args]
    required = known[: len(known) - len(ours.args.defaults)]
    changes = [f"has the new parameter {name}" for name in given if name not in known]
    changes += [f"has lost the parameter {name}" for name in required if name not in given]
    return f"{module}:{ours.name} {' and '.join(changes)}" if changes else ""


def unknown_operators(era: Era, vllm: Path) -> list[str]:
    """Native operators that vLLM calls and the plugin lacks. The text cannot show whether a call is reached."""
    known = {name for file in _PORTABLE.rglob("*.py") for name in _DEFINITION.findall(_read(file))}
    return [
        f"vllm/{file.relative_to(vllm).as_posix()} calls the native operator {name}"
        for file in sorted({file for pattern in era.callers for file in vllm.glob(pattern)})
        for name in sorted(_operators(_read(file)) - known - set(BYPASSED_OPERATORS))
    ]


def _operators(text: str) -> set[str]:
    imported = (re.sub(r" as \w+|#.*", "", names) for names in _IMPORT.findall(text))
    return {*_CALL.findall(text), *re.findall(r"\w+", " ".join(imported))}


def _read(file: Path) -> str:
    return file.read_text(encoding="utf-8", errors="replace")
