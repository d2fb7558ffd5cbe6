"""`python.conflicts`: requirements whose versions a device lets go unmet."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

Waiver = tuple[str, str]
"""Who asks, and for which package."""


def _declared(conflicts: Iterable[str]) -> list[Waiver]:
    pairs = (conflict.split(" needs ") for conflict in conflicts)
    return [(canonicalize_name(asker), canonicalize_name(wanted)) for asker, wanted in pairs]


def named_waivers(conflicts: Iterable[str]) -> set[Waiver]:
    return {(asker, wanted) for asker, wanted in _declared(conflicts) if "*" not in wanted}


def waivers_for(failure: str, conflicts: Iterable[str]) -> set[Waiver]:
    """A pattern waives only what a failed resolve blames, so that the asker's other pins still hold."""
    clause = r"([\w.-]+)(?:\[\S*\])?(?:[=<>!~]\S*)?(?: \(\S+\))? depends? on ([\w.-]+)\S*(?: and ([\w.-]+))?"
    blamed = {
        (found[1], wanted.rstrip("."))
        for found in re.finditer(clause, " ".join(failure.split()))
        for wanted in filter(None, found.groups()[1:])
    }
    declared = _declared(conflicts)
    return {(a, name) for a, name in blamed if any(a == by and fnmatchcase(name, p) for by, p in declared)}


def loosened(asker: str, line: str, waivers: Collection[Waiver]) -> str:
    """Keep the package, its extras and its marker, and accept any version."""
    requirement = Requirement(line)
    if (asker, canonicalize_name(requirement.name)) not in waivers:
        return line
    requirement.specifier = SpecifierSet()
    return str(requirement)


def uv_overrides(waivers: Collection[Waiver]) -> str:
    """The same for askers from an index, as the text of a uv.toml."""
    entries = []
    for asker in sorted({asker for asker, _ in waivers}):
        wanted = json.dumps(sorted(name for by, name in waivers if by == asker))
        entries.append(f'{{ package = {{ name = "{asker}" }}, dependencies = {wanted} }}')
    return f"override-dependencies = [{', '.join(entries)}]\n"
