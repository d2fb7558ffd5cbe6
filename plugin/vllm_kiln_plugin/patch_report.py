"""What the build tool asks about patches of both kinds. Packages are only read as text.

describe FILE...           what each patch says about itself
settle FOLDER FILE...      the same, for diffs whose paths may start inside the vLLM in FOLDER
check REQUEST.json         how each patch fares on the given packages
try FILE FOLDER VERSION    the hash of each file that a source patch would leave in a package
portable FOLDER            what has moved in the vLLM in FOLDER that portable mode relies on
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .portable.fit import nearest_era, unknown_operators
from .runtime.check import check_declaration
from .runtime.declarations import Declaration, read_declaration
from .runtime.errors import PatchError as RuntimePatchError
from .runtime.versions import out_of_range
from .source_patches.check import check_plan
from .source_patches.errors import MisfitError, PatchError
from .source_patches.patch_files import load_patch, settled
from .source_patches.plans import PlannedPatch, parse_plan, read_document
from .source_patches.trees import Tree, try_patch

ERRORS = (PatchError, RuntimePatchError)
_Finding = dict[str, Any]


@dataclass(frozen=True)
class Package:
    """With no folder and no reason in `unread`, it is not installed."""

    version: str = ""
    folder: str = ""
    baseline: str = ""
    unread: str = ""
    uncompared: str = ""


_Packages = Mapping[str, Package]


def _targeted(declaration: Declaration) -> list[str]:
    return list(dict.fromkeys(target.package for target in declaration.targets))


def describe(file: Path, vllm: Path | None = None) -> dict[str, Any]:
    if file.suffix == ".py":
        declaration = read_declaration(file)
        facts = {key: getattr(declaration, key) for key in ("id", "reason", "remove_when", "upstream")}
        patched = [str(target) for target in declaration.targets if target.kind != "needs"]
        facts |= {
            "kind": "runtime",
            "packages": _targeted(declaration),
            "targets": list(dict.fromkeys(patched)),
            "versions": declaration.versions,
            "processes": list(declaration.processes),
            "is_guess": False,
        }
    else:
        patch = settled(load_patch(file), vllm, lambda _: False)
        facts = {key: getattr(patch, key) for key in ("id", "reason", "remove_when", "upstream")}
        facts |= {
            "kind": "source",
            "packages": [patch.target],
            "targets": patch.paths,
            "versions": {patch.target: patch.versions} if patch.versions else {},
            "processes": [],
            "is_guess": patch.is_guess,
        }
    return {**facts, "file": str(file)}


def _trees(packages: _Packages) -> dict[str, tuple[Path, str]]:
    return {
        name: (Path(package.folder), package.version) for name, package in packages.items() if package.folder
    }


def _baselines(packages: _Packages) -> dict[str, Path]:
    return {name: Path(package.baseline) for name, package in packages.items() if package.baseline}


def _qualified(finding: _Finding, kind: str, targeted: list[str], packages: _Packages) -> _Finding:
    """Say what the verdict could not take into account. What was not read is never `ok`."""
    unread = [f"{name} was not read: {packages[name].unread}" for name in targeted if packages[name].unread]
    uncompared = [
        f"changes in {name} would go unnoticed, for want of the device's own release: {packages[name].uncompared}"
        for name in targeted
        if packages[name].uncompared and finding["status"] == "ok"
    ]
    is_read = not unread or finding["status"] not in ("", "ok")
    return {
        **finding,
        "status": finding["status"] if is_read else "missing",
        "detail": "\n".join(filter(None, (*unread, finding["detail"], *uncompared))),
        "kind": kind,
        "read": is_read,
    }


def _unread_source(planned: PlannedPatch, version: str) -> _Finding:
    fits = not version or planned.variant_for(version) is not None
    fails = not fits and not planned.inherited
    return {"id": planned.id, "status": "", "in_range": fits, "detail": "", "fails_build": fails}


def _check_sources(entries: list[dict[str, Any]], packages: _Packages) -> list[_Finding]:
    plan = parse_plan({"patches": entries}, Path())
    findings = []
    verdicts = check_plan(plan, _trees(packages), _baselines(packages))
    for planned, judged in zip(plan.patches, verdicts, strict=True):
        package = packages[planned.target]
        finding: _Finding = _unread_source(planned, package.version) if package.unread else dict(judged)
        if not finding["in_range"] and (package.folder or package.unread):
            where = f"it is for {planned.target} {planned.ranges}"
            finding["detail"] = "\n".join(filter(None, (finding["detail"], where)))
        findings.append(_qualified(finding, "source", [planned.target], packages))
    return findings


def _check_runtime(entry: dict[str, Any], packages: _Packages) -> _Finding:
    declaration = read_declaration(Path(entry["files"][0]))
    unread = {name for name in declaration.packages if packages[name].unread}
    readable = replace(
        declaration,
        targets=tuple(target for target in declaration.targets if target.package not in unread),
        versions={name: text for name, text in declaration.versions.items() if name not in unread},
    )
    inherited = entry["inherited"]
    finding: _Finding = dict(
        check_declaration(readable, _trees(packages), _baselines(packages), inherited=inherited)
    )
    if unread.intersection(_targeted(declaration)) and finding["status"] == "ok":
        finding["detail"] = ""
    if why := out_of_range(declaration.versions, lambda name: packages[name].version):
        if why not in finding["detail"]:
            finding["detail"] = f"{finding['detail']}\n{why}".strip()
        finding["in_range"] = False
        finding["fails_build"] = not inherited
    return _qualified(finding, "runtime", _targeted(declaration), packages)


def check(request: dict[str, Any]) -> list[_Finding]:
    packages = {name: Package(**facts) for name, facts in request["packages"].items()}
    runtime = [entry for entry in request["patches"] if entry["files"][0].endswith(".py")]
    sources = [entry for entry in request["patches"] if not entry["files"][0].endswith(".py")]
    findings = _check_sources(sources, packages)
    findings += [_check_runtime(entry, packages) for entry in runtime]
    return findings


def result_of(file: Path, folder: Path, version: str) -> dict[str, str | None]:
    patch = load_patch(file)
    tree = Tree(folder)
    if not patch.covers(version):
        raise PatchError(
            f"{file} has Versions {patch.versions}, which leaves out {version}. Correct that line."
        )
    status, detail = try_patch(patch, tree)
    if status != "ok":
        raise MisfitError(detail)
    return {path: tree.sha256(path) for path in patch.paths}


def portable_fit(vllm: Path) -> _Finding:
    fit = nearest_era(vllm)
    return {"adapter": fit.era.adapter, "moved": fit.problems, "doubts": unknown_operators(fit.era, vllm)}


def answer(verb: str, *words: str) -> dict[str, Any]:
    if verb == "describe":
        return {"patches": [describe(Path(word)) for word in words]}
    if verb == "settle":
        return {"patches": [describe(Path(word), Path(words[0])) for word in words[1:]]}
    if verb == "portable":
        return {"fit": portable_fit(Path(words[0]))}
    if verb == "check":
        return {"patches": check(read_document(Path(words[0])))}
    return {"files": result_of(Path(words[0]), Path(words[1]), words[2])}
