"""Install downloaded files into this Python. They were checked against the lock when they were fetched."""

from __future__ import annotations

import csv
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from importlib import invalidate_caches, metadata
from pathlib import Path
from typing import Any

from compile_bytecode import available_memory, compile_files, jobs_here

DOWNLOADS = Path("/inputs/downloads")
HOME = Path("/opt/kiln")
# A compiler at work on vLLM's kernels takes about this much.
_BYTES_PER_COMPILER = 3_000_000_000
_UNPACKED_PER_PACKED_BYTE = 8


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """/scratch is in memory where the builder has mounts, so it is used only when the files surely fit."""
    packed = sum(path.stat().st_size for path in DOWNLOADS.rglob("*"))
    fits = os.path.isdir("/scratch") and packed * _UNPACKED_PER_PACKED_BYTE < available_memory() / 2
    return tempfile.TemporaryDirectory(dir="/scratch" if fits else None)


def install(files: Sequence[Path], scratch: str, *options: str, **variables: str) -> None:
    environment = {
        "MAX_JOBS": str(jobs_here(_BYTES_PER_COMPILER)),
        **os.environ,
        **dict.fromkeys(("UV_CACHE_DIR", "TMPDIR", "HOME"), scratch),
        **dict.fromkeys(("UV_NO_INSTALLER_METADATA", "PYTHONDONTWRITEBYTECODE"), "1"),
        "UV_LINK_MODE": "copy" if scratch.startswith("/scratch") else "hardlink",
        **variables,
    }
    command = [
        str(DOWNLOADS / "uv"),
        "pip",
        "install",
        f"--python={sys.executable}",
        "--break-system-packages",
    ]
    command += ["--no-config", "--offline", "--no-index", "--no-deps", "--no-build-isolation", *options]
    # Wheels go first, so that a source release finds its build tools among them.
    for group in ([f for f in files if f.suffix == ".whl"], [f for f in files if f.suffix != ".whl"]):
        if group and (exit_code := subprocess.call([*command, *map(str, group)], env=environment)):
            sys.exit(exit_code)


def installed_files(packages: Iterable[str]) -> list[str]:
    """From RECORD as text: `metadata.files` looks for each on the disk."""
    invalidate_caches()
    return [
        os.path.join(str(package.locate_file("")), row[0])
        for package in map(metadata.distribution, packages)
        for row in csv.reader((package.read_text("RECORD") or "").splitlines())
        if row and not row[0].startswith("../")
    ]


def trim_settings() -> dict[str, Any]:
    return dict(json.loads((DOWNLOADS.parent / "trim.json").read_text()))


def finish(layer: str, packages: Mapping[str, str], skip_bytecode: Sequence[str] = ()) -> None:
    """Compile what was installed, and note it for the audit."""
    Path(sys.prefix, ".lock").unlink(missing_ok=True)
    uncompiled = compile_files(installed_files(packages), skip_bytecode)
    record = {"format": 1, "packages": packages, "uncompiled": uncompiled}
    (HOME / "installed").mkdir(parents=True, exist_ok=True)
    (HOME / "installed" / f"{layer}.json").write_text(json.dumps(record))
