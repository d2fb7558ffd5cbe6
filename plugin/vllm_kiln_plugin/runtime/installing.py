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
from .registry import id_of, is_file


def install(
    sources: Sequence[str], inherited: Collection[str], versions: Mapping[str, str], home: Path
) -> list[Finding]:
    """Replace the installed sets. Nothing is written unless all of them fit."""
    ids = [id_of(source) for source in sources]
    if repeated := sorted({name for name in ids if ids.count(name) > 1}):
        raise DeclarationError(f"two runtime patches are called {repeated[0]}. Rename one of the files.")
    if unknown := sorted(set(inherited) - set(ids)):
        raise DeclarationError(f"--inherited names {unknown[0]}, which is not among the patches to install.")
    entries, findings, files = [], [], {}
    for source in sources:
        declared = read_declaration(path_of(source))
        is_inherited = declared.id in inherited
        finding = check_declaration(
            declared, installed_trees(declared.packages, versions), inherited=is_inherited
        )
        if not finding["in_range"] and is_inherited:
            finding["detail"] = finding["detail"].partition("\n")[0]
        skipped = "" if finding["in_range"] else finding["detail"]
        roles = list(declared.processes)
        entries.append(
            index.Entry(declared.id, not is_file(source), is_inherited, roles, declared.modules, skipped)
        )
        findings.append(finding)
        if is_file(source):
            files[f"{declared.id}.py"] = Path(source).read_bytes()
    if misfits := [finding for finding in findings if finding["fails_build"]]:
        problems = "".join(f"runtime patch {each['id']} does not fit: {each['detail']}\n" for each in misfits)
        removal = how_to_remove([each["id"] for each in misfits])
        raise PatchError(f"{problems}Update the patch for these versions. {removal}")
    _replace(home / index.FOLDER, {**files, "index": index.text(entries, dict(versions)).encode()})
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
