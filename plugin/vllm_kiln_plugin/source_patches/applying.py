"""Applies a plan to the installed packages, and records it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from .errors import MisfitError, MissingError, how_to_remove
from .installed import Contents, contents_to_write, find_folder, find_version
from .patch_files import Patch, settled
from .plans import PatchPlan, PlannedPatch
from .record import RECORD_NAME, Entry, read_record, render_record, verify
from .trees import Tree, revert_patch, try_patch
from .writing import replace_files


def fails_build(status: str, in_range: bool, inherited: bool) -> bool:
    """Only a built-in (`inherited`) patch may be skipped, and only when it is out of range or already upstream."""
    if not in_range or status == "upstream":
        return not inherited
    return status in ("missing", "conflict")


def _try_planned(planned: PlannedPatch, patch: Patch | None, tree: Tree, version: str) -> Entry:
    if patch is None:
        status = "out-of-range"
        detail = f"it is for {planned.target} {planned.ranges}"
    else:
        status, detail = try_patch(patch, tree)
    if fails_build(status, patch is not None, planned.inherited):
        remedies = {
            "out-of-range": "If it is still needed, widen its Versions.",
            "upstream": "It is no longer needed.",
        }
        remedy = remedies.get(status, "Make the diff again from this version.")
        raise MisfitError(
            f"Patch {planned.id} does not fit {planned.target} {version}: {detail}. "
            f"{remedy} {how_to_remove([planned.id])}"
        )
    patch = patch or planned.variants[0]
    return Entry(
        **patch.header(),
        sha256=patch.sha256,
        status="applied" if status == "ok" else status,
        detail=detail or f"changes {', '.join(patch.paths)}",
        folder=str(tree.folder),
        version=version,
        files={path: tree.sha256(path) for path in patch.paths} if status == "ok" else {},
        text=patch.plain_text,
    )


def _entry_for(planned: PlannedPatch, tree: Tree, version: str, earlier: Entry | None) -> Entry:
    """`earlier` is what an earlier run recorded under this id, if the files still agree with it."""
    patch = planned.variant_for(version)
    if earlier and earlier.folder == str(tree.folder) and earlier.version == version:
        is_same = earlier.sha256 == (patch or planned.variants[0]).sha256
        if is_same and (earlier.status == "applied" or planned.inherited):
            return earlier
        if earlier.status == "applied":
            # Later patches may keep the old edition from being reverted. The new one must then fit on top.
            with suppress(MisfitError):
                revert_patch(earlier.patch(), tree)
    return _try_planned(planned, patch, tree, version)


def as_installed(plan: PatchPlan) -> PatchPlan:
    """The plan, with each patch's paths read against the installed packages."""
    vllm = find_folder("vllm")

    def read(patch: Patch) -> Patch:
        return settled(patch, vllm, lambda name: find_folder(name) is not None)

    patches = (replace(planned, variants=tuple(map(read, planned.variants))) for planned in plan.patches)
    return replace(plan, patches=tuple(patches))


def _installed_folder(planned: PlannedPatch) -> Path:
    folder = find_folder(planned.target)
    if folder is None:
        raise MissingError(
            f"Patch {planned.id} is for the package {planned.target}, which is not installed. "
            f"Install it, or correct the patch's Target.{planned.variants[0].other_reading}"
        )
    return folder


def _apply_in_memory(
    plan: PatchPlan, home: Path, *, compiles_each: bool
) -> tuple[dict[str, Entry], dict[str, Tree], dict[Path, int]]:
    entries = {entry.id: entry for entry in read_record(home)}
    sound = {result.id: entries[result.id] for result in verify(home) if result.status != "failed"}
    trees: dict[str, Tree] = {}
    modes: dict[Path, int] = {}
    for planned in plan.patches:
        if planned.target not in trees:
            trees[planned.target] = Tree(_installed_folder(planned), {}, compiles_each)
        tree = trees[planned.target]
        version = plan.versions.get(planned.target) or find_version(planned.target)
        entry = _entry_for(planned, tree, version, sound.get(planned.id))
        if entry is not sound.get(planned.id):
            entries.pop(planned.id, None)  # The record keeps the order in which patches went in.
            entries[planned.id] = entry
            if entry.status == "applied":
                _set_modes(planned.variant_for(version), tree, modes)
    return entries, trees, modes


def apply_plan(plan: PatchPlan, home: Path) -> list[Entry]:
    """Returns the entries of the plan's patches. On any error, no file has changed."""
    recorded = read_record(home)
    entries, trees, modes = _apply_in_memory(plan, home, compiles_each=False)
    if not all(tree.compiles() for tree in trees.values()):
        # Compiling after each patch is slow, but it shows which patch is at fault.
        entries, trees, modes = _apply_in_memory(plan, home, compiles_each=True)
    contents: Contents = {}
    for tree in trees.values():
        contents |= contents_to_write(tree, modes)
    if not recorded or list(entries.values()) != recorded:
        contents[home / RECORD_NAME] = render_record(list(entries.values()))
    replace_files(contents, modes)
    return [entries[planned.id] for planned in plan.patches]


def _set_modes(patch: Patch | None, tree: Tree, modes: dict[Path, int]) -> None:
    """A file gets the mode that the diff gives it. Otherwise one that moves keeps its own."""
    if patch is None:
        return
    for change in patch.changes:
        if change.old and change.new and change.old != change.new:
            old = tree.file(change.old)
            if old in modes or old.exists():
                modes[tree.file(change.new)] = modes.get(old) or old.stat().st_mode & 0o777
    for path, mode in patch.modes:
        modes[tree.file(path)] = mode
