"""The list of an image's runtime patches. Every Python start reads it, so it is tab-separated text."""

from __future__ import annotations

import os

from .errors import PatchError

FOLDER = "runtime-patches"
HEADER = "vllm-kiln runtime patches, format 1"

# The package versions in this image's index, once its patches are armed. They win over a package's metadata.
declared_versions: dict[str, str] = {}


class Entry:
    """`skipped` says why the set is out of range. It is empty for one that applies."""

    def __init__(
        self, id: str, built_in: bool, inherited: bool, processes: list[str], modules: list[str], skipped: str
    ) -> None:
        self.id = id
        self.built_in = built_in
        self.inherited = inherited
        self.processes = processes
        self.modules = modules
        self.skipped = skipped

    def source(self, home: str) -> str:
        return self.id if self.built_in else os.path.join(home, FOLDER, f"{self.id}.py")


def is_file(source: str) -> bool:
    """A set's source is either a file or the id of a built-in set."""
    return source.endswith(".py")


def id_of(source: str) -> str:
    return os.path.basename(source).removesuffix(".py").replace("_", "-")


def default_home() -> str:
    return os.environ.get("KILN_HOME") or "/opt/kiln"


def location(home: str) -> str:
    return os.path.join(home, FOLDER, "index")


def text(entries: list[Entry], versions: dict[str, str]) -> str:
    rows = [[HEADER]]
    rows += [["version", package, version] for package, version in sorted(versions.items())]
    rows += [["patch", *_fields_of(entry)] for entry in entries]
    rows.append(["end"])
    return "".join("\t".join(row) + "\n" for row in rows)


def _fields_of(entry: Entry) -> list[str]:
    return [
        entry.id,
        "built-in" if entry.built_in else "file",
        "inherited" if entry.inherited else "own",
        ",".join(entry.processes),
        ",".join(entry.modules),
        " ".join(entry.skipped.split()),
    ]


def _entry_from(fields: list[str]) -> Entry:
    name, origin, owner, processes, modules, skipped = fields
    return Entry(
        id=name,
        built_in=origin == "built-in",
        inherited=owner == "inherited",
        processes=processes.split(",") if processes else [],
        modules=modules.split(","),
        skipped=skipped,
    )


def read(home: str) -> tuple[list[Entry], dict[str, str]]:
    """The sets, and the versions that the device declares. Both are empty where nothing was installed."""
    entries: list[Entry] = []
    versions: dict[str, str] = {}
    if not os.path.lexists(os.path.join(home, FOLDER)):
        return entries, versions
    try:
        with open(location(home), "rb") as file:
            header, *lines, end = file.read().decode().splitlines()
        if header != HEADER or end != "end":
            raise ValueError("it is cut short, or not in format 1")
        for line in lines:
            kind, *fields = line.split("\t")
            if kind == "version":
                package, version = fields
                versions[package] = version
            else:
                entries.append(_entry_from(fields))
    except (OSError, ValueError) as error:
        raise PatchError(
            f"cannot read {location(home)}: {getattr(error, 'strerror', error)}. "
            "Rebuild the image, and mount nothing over that folder."
        ) from error
    return entries, versions
