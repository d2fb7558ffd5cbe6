"""Run one of a device's steps, and note for the audit which packages it changed.

Usage: run_step.py package|source|script [NAME=VALUE]...
"""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from importlib import invalidate_caches
from pathlib import Path

from installing import DOWNLOADS, HOME, finish, install, scratch_folder
from probe_base import installed_packages

INPUTS = DOWNLOADS.parent
RECORD = HOME / "installed/steps.json"


def install_package(variables: Mapping[str, str]) -> None:
    with scratch_folder() as scratch:
        tools = f"{scratch}/build-packages"
        install(sorted(DOWNLOADS.glob("build-packages/*")), scratch, f"--target={tools}")
        (source,) = (*DOWNLOADS.glob("packages/*"), *INPUTS.glob("source/*"))
        if source.is_dir():  # A build writes into its tree.
            source = Path(shutil.copytree(source, f"{scratch}/tree"))
        path = os.pathsep.join(filter(None, (tools, {**os.environ, **variables}.get("PYTHONPATH"))))
        install([source], scratch, "--reinstall", **{**variables, "PYTHONPATH": path})


def run_script(variables: Mapping[str, str]) -> None:
    (script,) = INPUTS.glob("script/*")
    with tempfile.TemporaryDirectory() as folder:
        if exit_code := subprocess.call(["bash", str(script)], env={**os.environ, **variables}, cwd=folder):
            sys.exit(f"{script.name} ended with exit code {exit_code}.")


def install_times() -> set[tuple[str, int]]:
    """They tell a package that was installed again at the same version."""
    records = (file for folder in sys.path for file in Path(folder).glob("*.dist-info/RECORD"))
    return {
        (re.sub(r"[_.]+", "-", file.parent.name.partition("-")[0]).lower(), file.stat().st_mtime_ns)
        for file in records
    }


def record_changes(before: Mapping[str, str], times: set[tuple[str, int]], compiles: bool) -> None:
    invalidate_caches()
    after = installed_packages()
    changes = {
        name: after.get(name) for name in sorted({*before, *after}) if before.get(name) != after.get(name)
    }
    changes.update({name: after[name] for name, _ in install_times() - times if name in after})
    protected = json.loads((HOME / "protected.json").read_text())["packages"]
    # A vLLM that the device itself replaced is no longer the recorded one.
    for name in changes.keys() & protected.keys():
        if before.get(name) == protected[name]["version"]:
            sys.exit(
                f"The step changes {name} {before[name]} to {after.get(name, 'nothing')}, but python.protected "
                "keeps the base's. Drop the step, or use a base without that package."
            )
    earlier = json.loads(RECORD.read_text())["packages"] if RECORD.exists() else {}
    if compiles:
        finish("steps", {name: version for name, version in changes.items() if version})
    RECORD.write_text(json.dumps({"format": 1, "packages": {**earlier, **changes}}))


if __name__ == "__main__":
    kind, *assignments = sys.argv[1:]
    found, installed_at = installed_packages(), install_times()
    (run_script if kind == "script" else install_package)(dict(entry.split("=", 1) for entry in assignments))
    record_changes(found, installed_at, compiles=kind != "script")
