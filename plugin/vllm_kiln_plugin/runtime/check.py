"""Says how a runtime patch would fare on a release, which it only reads."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..source_patches.check import Finding
from ..source_patches.installed import find_folder, find_version
from . import index
from .declarations import Declaration, path_of, read_declaration
from .errors import PatchError
from .lookup import Sources
from .targets import Target
from .versions import out_of_range

Trees = Mapping[str, tuple[Path, str]]


def check_declaration(
    declaration: Declaration,
    trees: Trees,
    baselines: Mapping[str, Path] | None = None,
    *,
    inherited: bool = False,
) -> Finding:
    """`trees` maps each package to its own folder and version; `baselines` to an older folder.

    Out of range, a set fails the build unless it is inherited.
    """
    folders = {package: folder for package, (folder, _) in trees.items() if folder.is_dir()}
    versions = {package: version for package, (_, version) in trees.items()}
    skipped = out_of_range(declaration.versions, lambda package: versions.get(package, ""))
    baselines = baselines or {}
    sources = Sources(folders)
    earlier = Sources(baselines)
    notes: dict[str, list[str]] = {"missing": [], "signature": [], "body": [], "unread": []}
    for target in declaration.targets:
        if target.package not in folders:
            notes["missing"].append(f"the package {target.package} is not there")
        elif note := _judge(target, sources, earlier):
            kind, text = note
            notes[kind].append(text)
    for package in sorted(declaration.versions):
        if not versions.get(package):
            notes["unread"].append(f"the version of {package} is unknown")

    if notes["missing"]:
        status = "missing"
    elif notes["signature"] or notes["body"]:
        status = "changed"
    else:
        status = "ok"
    lines = [skipped] if skipped else []
    for group in notes.values():
        lines += group
    is_broken = bool(notes["missing"] or notes["signature"])
    return Finding(
        id=declaration.id,
        status=status,
        in_range=not skipped,
        detail="\n".join(dict.fromkeys(lines)) or "every target is as declared",
        fails_build=not inherited if skipped else is_broken,
    )


def _judge(target: Target, sources: Sources, earlier: Sources) -> tuple[str, str] | None:
    """The kind and the text of a note, unless the target is as declared."""
    found = sources.find(target.module, target.name)
    if found is None:
        return "missing", f"{target} is missing"
    if target.signature and found.signature and found.signature != target.signature:
        return "signature", target.mismatch(found.signature)
    before = earlier.find(target.module, target.name)
    if before and before.node and found.node:
        diff = difflib.unified_diff(
            before.code(), found.code(), f"baseline {target}", str(target), lineterm=""
        )
        if text := "\n".join(diff):
            return "body", text
    if (target.name and found.node is None) or (target.signature and not found.signature):
        return "unread", f"{target} cannot be read as text, and is checked when the patch is applied"
    return None


def installed_trees(packages: Iterable[str], versions: Mapping[str, str]) -> Trees:
    """`versions` wins over a package's own metadata, where vendors write 0.11.0 as 0.11.1.dev0+cpu."""
    folders = {package: find_folder(package) for package in packages}
    return {
        name: (folder, versions.get(name) or find_version(name)) for name, folder in folders.items() if folder
    }


def check_installed(home: Path) -> list[Finding]:
    """Check each set of an image against its packages. A damaged index raises PatchError."""
    entries, versions = index.read(str(home))
    findings = []
    for entry in entries:
        try:
            declaration = read_declaration(path_of(entry.source(str(home))))
            trees = installed_trees(declaration.packages, versions)
            finding = check_declaration(declaration, trees, inherited=entry.inherited)
        except PatchError as error:
            finding = Finding(
                id=entry.id, status="missing", in_range=True, detail=str(error), fails_build=True
            )
        else:
            if (finding["in_range"] and entry.skipped) or declaration.modules != entry.modules:
                finding["status"] = "changed"
                finding["fails_build"] = True
                finding["detail"] = (
                    "the patch or its packages changed after it was installed, so it would not run"
                )
        findings.append(finding)
    return findings
