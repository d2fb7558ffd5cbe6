"""Checks an image's runtime patches against its packages, then stores them with their index."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from ..source_patches.check import Finding
from ..source_patches.errors import how_to_remove
from . import index
from .check import check_declaration, installed_trees
from .declarations import path_of, read_declaration
from .errors import DeclarationError, PatchError
from .index import id_of, is_file


def install(
    sources: Sequence[str], inherited: Collection[str], versions: Mapping[str, str], home: Path
) -> list[Finding]:
    """Replace the installed sets. Nothing is written unless all of them fit."""
    ids = [id_of(source) for source in sources]
    if repeated := sorted({name for name in ids if ids.count(name) > 1}):
        raise DeclarationError(f"two runtime patches are called {repeated[0]}. Rename one of the files.")
    if unknown := sorted(set(inherited) - set(ids)):
        raise DeclarationError(f"--inherited names {unknown[0]}, which is not among the patches to install.")
    entries = []
    findings = []
    files = {}
    for source in sources:
        declared = read_declaration(path_of(source))
        is_inherited = declared.id in inherited
        trees = installed_trees(declared.packages, versions)
        finding = check_declaration(declared, trees, inherited=is_inherited)
        if not finding["in_range"] and is_inherited:
            finding["detail"] = finding["detail"].partition("\n")[0]
        entry = index.Entry(
            id=declared.id,
            built_in=not is_file(source),
            inherited=is_inherited,
            processes=list(declared.processes),
            modules=declared.modules,
            skipped="" if finding["in_range"] else finding["detail"],
        )
        entries.append(entry)
        findings.append(finding)
        if is_file(source):
            files[f"{declared.id}.py"] = Path(source).read_bytes()
    if misfits := [finding for finding in findings if finding["fails_build"]]:
        problems = "".join(
            f"runtime patch {misfit['id']} does not fit: {misfit['detail']}\n" for misfit in misfits
        )
        removal = how_to_remove([misfit["id"] for misfit in misfits])
        raise PatchError(f"{problems}Update the patch for these versions. {removal}")
    files["index"] = index.text(entries, dict(versions)).encode()
    _replace(home / index.FOLDER, files)
    return findings


def _replace(folder: Path, files: Mapping[str, bytes]) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        staged = Path(scratch, "new")
        staged.mkdir()
        # The server runs as another user than the build.
        staged.chmod(0o755)
        for name, content in files.items():
            (staged / name).write_bytes(content)
            (staged / name).chmod(0o644)
        shutil.rmtree(folder, ignore_errors=True)
        staged.rename(folder)
