"""Checks that no distribution has overwritten another's files."""

from __future__ import annotations

import re
from itertools import combinations
from pathlib import Path

from .contents import Recorded
from .image import Image, Verdict, judge, noted

# Launchers and data outside the import path, and what careless wheels leave at the top of it.
_TRIVIAL = re.compile(
    r"\.\./|(tests?|docs?|examples?|benchmarks?|licenses?)/|(build_backend|setup|conftest)\.py$"
    r"|(readme|licen[cs]e|copying|notice|authors|changelog|changes)[^/]*(?<!\.py)$|[^/]*\.(md|rst|txt|toml)$",
    re.IGNORECASE,
)
# Room for a licence header.
_LARGEST_NAMESPACE_FILE = 2048


def overlaps(image: Image) -> Verdict:
    owners: dict[str, list[tuple[str, Recorded]]] = {}
    for name, files in image.files.items():
        for file in files:
            if file.digest:
                owners.setdefault(file.path, []).append((name, file))
    clashes: dict[tuple[str, str], list[str]] = {}
    for claims in owners.values():
        for (one, file), (other, rival) in combinations(claims, 2):
            if one != other and _differ(file, rival) and not _is_trivial(file, rival):
                clashes.setdefault((one, other), []).append(file.name)
    problems: list[str] = []
    inherited: list[str] = []
    for (one, other), names in clashes.items():
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        found = inherited if {one, other} <= image.vendors_own else problems
        found.append(
            f"{one} {image.versions[one]} and {other} {image.versions[other]} "
            f"both own {min(names)}{more}, with different contents"
        )
    compared = f"{len(owners)} files were compared" if owners else "no package lists its files' hashes"
    return judge(problems, compared, noted(inherited), saw_anything=bool(owners))


def _differ(one: Recorded, other: Recorded) -> bool:
    """Some installers write a digest in hexadecimal, which says nothing beside one in base 64."""
    first = one.digest.rstrip("=")
    second = other.digest.rstrip("=")
    if len(first) != len(second):
        return one.size != other.size
    return first != second


def _is_trivial(one: Recorded, other: Recorded) -> bool:
    if _TRIVIAL.match(one.name):
        return True
    path = Path(one.path)
    if path.name != "__init__.py" or max(one.size, other.size) > _LARGEST_NAMESPACE_FILE:
        return False
    text = path.read_text(errors="replace") if path.is_file() else ""
    code = re.sub(r"(?s)\"\"\".*?\"\"\"|#[^\n]*", "", text)
    return not code.strip() or "extend_path" in code or "declare_namespace" in code
