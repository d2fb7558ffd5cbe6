"""Fetch packages with the host's apt, and install nothing on the host."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from pathlib import Path

from vllm_kiln.errors import UnavailableError, last_lines
from vllm_kiln.leftovers import scratch_folder
from vllm_kiln.processes import run_captured


def unpack_debian_packages(names: Sequence[str], root: Path, remedy: str) -> None:
    with scratch_folder() as folder:
        (folder / "lists/partial").mkdir(parents=True)
        apt = ["apt-get", "-q", "-o", f"Dir::State::lists={folder}/lists", "-o", f"Dir::Cache={folder}"]
        run_captured([*apt, "update"])  # One dead source among the host's fails this, harmlessly.
        exit_code, output = run_captured([*apt, "download", *names], folder=folder)
        for package in folder.glob("*.deb"):
            exit_code = (
                exit_code or run_captured(["dpkg-deb", "--extract", str(package), f"{folder}/root"])[0]
            )
        if exit_code:
            raise UnavailableError(
                f"apt could not fetch {', '.join(names)}:\n{last_lines(output, 6)}", remedy
            )
        shutil.move(folder / "root", root)
