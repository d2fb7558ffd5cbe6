"""Says how a plan's patches would fare on a release, which it only reads."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

from .applying import fails_build
from .errors import MisfitError
from .patch_files import Patch
from .plans import PatchPlan, PlannedPatch
from .syntax import definitions
from .trees import Tree, apply_patch, try_patch

_BEST_FIRST = ("upstream", "ok", "changed", "conflict", "missing")


class Finding(TypedDict):
    id: str
    status: str
    in_range: bool
    detail: str
    fails_build: bool


def _touched(path: str, before: Tree, after: Tree) -> dict[str, str | None]:
    """The definitions that differ, as they are afterwards."""
    old = definitions(before.read(path) or "")
    new = definitions(after.read(path) or "")
    return {name: new.get(name) for name in sorted({*old, *new}) if old.get(name) != new.get(name)}


def _upstream_diff(patch: Patch, before: Tree, after: Tree, baseline: Path) -> str:
    lines: list[str] = []
    for path in patch.paths:
        if not path.endswith(".py"):
            continue
        then = definitions(Tree(baseline).read(path) or "")
        now = definitions(Tree(before.folder).read(path) or "")
        if then == now:
            continue
        for name in _touched(path, before, after):
            old = then.get(name, "").splitlines()
            new = now.get(name, "").splitlines()
            lines += difflib.unified_diff(
                old, new, f"baseline {path}: {name}", f"{path}: {name}", lineterm=""
            )
    return "\n".join(lines)


def _has_baseline_result(patch: Patch, tree: Tree, baseline: Path) -> bool:
    """Whole definitions can be compared as ASTs, which sees through more reformatting than hunks do."""
    patched = Tree(baseline)
    try:
        apply_patch(patch, patched)
    except MisfitError:
        return False
    for path in patch.paths:
        wanted = _touched(path, Tree(baseline), patched) if path.endswith(".py") else {}
        text = tree.read(path)
        present = definitions(text or "")
        if not wanted or text is None or any(present.get(name) != code for name, code in wanted.items()):
            return False
    return True


def _judge(patch: Patch, tree: Tree, baseline: Path | None) -> tuple[str, str, str]:
    """What a build would find, the status in the light of the baseline, and the detail."""
    before = tree.fork()
    status, detail = try_patch(patch, tree)
    if baseline and status == "ok":
        diff = _upstream_diff(patch, before, tree, baseline)
        if diff:
            return status, "changed", diff
    if baseline and status == "conflict" and _has_baseline_result(patch, tree, baseline):
        return status, "upstream", "the change is already there, but rewritten so that a build cannot tell"
    return status, status, detail


def _check(planned: PlannedPatch, version: str, built: Tree, tried: Tree, baseline: Path | None) -> Finding:
    """`built` has the earlier patches that a build applies; `tried` also has those out of range."""
    patch = planned.variant_for(version)
    if patch:
        try_patch(patch, tried)
        in_build, status, detail = _judge(patch, built, baseline)
    else:
        outcomes = {variant: _judge(variant, tried.fork(), baseline) for variant in planned.variants}
        best = min(outcomes, key=lambda variant: _BEST_FIRST.index(outcomes[variant][1]))
        try_patch(best, tried)
        in_build, status, detail = outcomes[best]
    fails = fails_build(in_build, patch is not None, planned.inherited)
    return Finding(id=planned.id, status=status, in_range=patch is not None, detail=detail, fails_build=fails)


def check_plan(
    plan: PatchPlan, releases: Mapping[str, tuple[Path, str]], baselines: Mapping[str, Path] | None = None
) -> list[Finding]:
    """`releases` maps each target to its package folder and version; `baselines` to an older folder."""
    # Compiling a file after each of its patches is slow, and needed only to tell which one broke it.
    findings, compiles = _check_all(plan, releases, baselines or {}, compiles_each=False)
    if not compiles:
        findings, _ = _check_all(plan, releases, baselines or {}, compiles_each=True)
    return findings


def _check_all(
    plan: PatchPlan,
    releases: Mapping[str, tuple[Path, str]],
    baselines: Mapping[str, Path],
    *,
    compiles_each: bool,
) -> tuple[list[Finding], bool]:
    trees = {
        target: (Tree(folder, {}, compiles_each), Tree(folder, {}, compiles_each))
        for target, (folder, _) in releases.items()
        if folder.is_dir()
    }
    findings = []
    for planned in plan.patches:
        if planned.target in trees:
            _, version = releases[planned.target]
            built, tried = trees[planned.target]
            findings.append(_check(planned, version, built, tried, baselines.get(planned.target)))
        else:
            advice = planned.variants[0].other_reading
            detail = f"the package {planned.target} is not there.{advice}".removesuffix(".")
            findings.append(
                Finding(id=planned.id, status="missing", in_range=True, detail=detail, fails_build=True)
            )
    return findings, all(tree.compiles() for pair in trees.values() for tree in pair)
