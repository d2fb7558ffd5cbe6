"""The list of an image's runtime patches. Every Python start reads it, so it is tab-separated text."""

from __future__ import annotations

import os

from .errors import PatchError

FOLDER = "runtime-patches"
HEADER = "vllm-kiln runtime patches, format 1"


class Entry:
    """`skipped` says why the set is out of range. It is empty for one that applies."""

    def __init__(
        self, id: str, built_in: bool, inherited: bool, processes: list[str], modules: list[str], skipped: str
    ) -> None:
        self.id, self.built_in, self.inherited = id, built_in, inherited
        self.processes, self.modules, self.skipped = processes, modules, skipped

    def source(self, home: str) -> str:
        return self.id if self.built_in else os.path.join(home, FOLDER, f"{self.id}.py")


def default_home() -> str:
    return os.environ.get("KILN_HOME") or "/opt/kiln"


def location(home: str) -> str:
    return os.path.join(home, FOLDER, "index")


def text(entries: list[Entry], versions: dict[str, str]) -> str:
    rows = [[HEADER], *(["version", *pair] for pair in sorted(versions.items()))]
    for entry in entries:
        origin = ["built-in" if entry.built_in else "file", "inherited" if entry.inherited else "own"]
        lists = [",".join(entry.processes), ",".join(entry.modules)]
        rows.append(["patch", entry.id, *origin, *lists, " ".join(entry.skipped.split())])
    return "".join("\t".join(row) + "\n" for row in [*rows, ["end"]])


def read(home: str) -> tuple[list[Entry], dict[str, str]]:
    """The sets, and the versions that the device declares. Both are empty where nothing was installed."""
    entries: list[Entry] = []
    versions: dict[str, str] = {}
    if not os.path.lexists(os.path.join(home, FOLDER)):
        return entries, versions
    try:
        with open(location(home), "rb") as file:
            header, *lines, end = file.read().decode().splitlines()
        if (header, end) != (HEADER, "end"):
            raise ValueError("it is cut short, or not in format 1")
        for kind, *fields in (line.split("\t") for line in lines):
            if kind == "version":
                package, versions[package] = fields
            else:
                name, origin, owner, processes, modules, skipped = fields
                roles = processes.split(",") if processes else []
                entries.append(
                    Entry(
                        name, origin == "built-in", owner == "inherited", roles, modules.split(","), skipped
                    )
                )
    except (OSError, ValueError) as error:
        raise PatchError(
            f"cannot read {location(home)}: {getattr(error, 'strerror', error)}. "
            "Rebuild the image, and mount nothing over that folder."
        ) from error
    return entries, versions
