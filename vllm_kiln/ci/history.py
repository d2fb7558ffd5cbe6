"""The input hashes that the devices had at another commit."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from vllm_kiln import paths
from vllm_kiln.errors import UnavailableError, UsageError, last_lines
from vllm_kiln.leftovers import scratch_folder
from vllm_kiln.processes import run_captured
from vllm_kiln.progress import Progress

_RUN = "import sys; sys.path.insert(0, sys.argv.pop(1)); from vllm_kiln.cli.main import run; run()"


def hashes_at(reference: str, images: Sequence[Path], progress: Progress) -> set[str]:
    """Where the tool itself is in the repository, that commit's tool does the hashing: its code is an input too."""
    if not reference.strip("0"):  # What CI services give as the commit before a new branch.
        return set()
    images = [folder.resolve() for folder in images]
    top = _repository([*images, *([] if paths.INSTALLED else [paths.DATA]), Path.cwd()])
    with scratch_folder() as scratch:
        tree = _check_out(top, reference, scratch)

        def then(path: Path) -> Path:
            return tree / path.relative_to(top) if path.is_relative_to(top) else path

        tool = then(paths.PACKAGE) if not paths.INSTALLED else paths.PACKAGE
        folders = [
            word for folder in map(then, images) if folder.is_dir() for word in ("--images", str(folder))
        ]
        command = [sys.executable, "-I", "-c", _RUN, str(tool.parent), "matrix", *folders]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        progress.note(
            f"The devices at {reference} cannot be read, so all count as changed:\n{last_lines(result.stderr, 3)}"
        )
        return set()
    return {build["inputs"] for entry in json.loads(result.stdout)["include"] for build in entry["builds"]}


def _repository(folders: Sequence[Path]) -> Path:
    if not shutil.which("git"):
        raise UnavailableError("--since needs git, which is not on PATH.", "Install git.")
    for folder in folders:
        exit_code, output = run_captured(["git", "rev-parse", "--show-toplevel"], folder=folder)
        if exit_code == 0:
            return Path(output.strip()).resolve()
    raise UsageError("--since needs the devices in a git repository.", "Run it in a clone, or leave it out.")


def _check_out(top: Path, reference: str, folder: Path) -> Path:
    """Through an index of its own, so that the user's repository does not change."""
    environment = {**os.environ, "GIT_INDEX_FILE": str(folder / "index")}
    for words in (
        ["read-tree", "--end-of-options", reference],
        ["checkout-index", "--all", f"--prefix={folder}/tree/"],
    ):
        exit_code, output = run_captured(["git", *words], environment=environment, folder=top)
        if exit_code:
            raise UsageError(
                f"--since {reference} cannot be read in {top}:\n{last_lines(output, 2)}",
                "Name a commit that this clone has. A shallow clone needs `git fetch --unshallow` first.",
            )
    return folder / "tree"
