"""The command line: `apply PLAN.json`."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from .applying import apply_plan, as_installed
from .errors import PatchError
from .patch_files import load_patches
from .plans import load_plan

ERRORS = (PatchError,)


def _apply(path: Path) -> None:
    plan = as_installed(load_plan(path))
    entries = apply_plan(plan, Path(os.environ.get("KILN_HOME") or "/opt/kiln"))
    for planned, entry in zip(plan.patches, entries, strict=True):
        print(f"{entry.id}: {entry.status} ({entry.detail})")
        patch = planned.variant_for(entry.version) or planned.variants[0]
        for notice in patch.notices:
            print(f"{entry.id}: {notice}")


def answer(*files: str) -> dict[str, object]:
    patches = [
        {"file": file, **patch.header(), "paths": patch.paths, "notices": list(patch.notices)}
        for file, patch in zip(files, load_patches([Path(file) for file in files]), strict=True)
    ]
    return {"format": 1, "patches": patches}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m vllm_kiln_plugin.source_patches")
    verbs = parser.add_subparsers(dest="verb", required=True)
    apply = verbs.add_parser("apply", help="patch the installed packages")
    apply.add_argument("plan", type=Path)
    options = parser.parse_args(arguments)
    try:
        _apply(options.plan)
    except ERRORS as error:
        print(error, file=sys.stderr)
        return error.exit_code
    except OSError as error:
        print(f"Cannot patch: {error}. Check the permissions and the free space.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
