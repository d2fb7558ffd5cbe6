"""Print the image's system, conda and Python packages and its patches, as JSON. It imports no package of them."""

import importlib.util
import json
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

HOME = Path("/opt/kiln")
BASE_PACKAGES = HOME / "base-packages.json"
Entry = dict[str, Any]
_QUERIES = {
    "deb": [
        "dpkg-query",
        "--show",
        "--showformat=${db:Status-Status}\t${Package}\t${Version}\t${Architecture}\t"
        "${source:Package}@${source:Version}\t\n",
    ],
    "rpm": [
        "rpm",
        "--query",
        "--all",
        "--queryformat=installed\t%{NAME}\t%{EVR}\t%{ARCH}\t%{SOURCERPM}\t%{LICENSE}\n",
    ],
}


def system_packages() -> Iterator[Entry]:
    for kind, command in _QUERIES.items():
        if shutil.which(command[0]):
            # One of the two may be there without its database, and then knows of nothing.
            for line in subprocess.run(
                command, capture_output=True, text=True, check=False
            ).stdout.splitlines():
                status, name, version, architecture, source, licence = line.split("\t")
                if status == "installed":
                    yield {
                        "kind": kind,
                        "name": name,
                        "version": version,
                        "licence": licence,
                        "arch": architecture,
                        "upstream": source,  # Distributions name the source package in their advisories.
                    }


def conda_packages() -> Iterator[Entry]:
    for prefix in {sys.prefix, sys.base_prefix}:
        for file in Path(prefix).glob("conda-meta/*.json"):
            record = json.loads(file.read_bytes())
            kept = {key: record.get(key) or "" for key in ("name", "version", "build", "subdir")}
            yield {"kind": "conda", "licence": record.get("license") or "", **kept}


def python_packages() -> Iterator[Entry]:
    for distribution in metadata.distributions():
        fields: Any = distribution.metadata
        if fields["Name"]:
            yield {
                "kind": "pypi",
                "name": re.sub(r"[-_.]+", "-", fields["Name"]).lower(),
                "version": distribution.version,
                "licence": fields.get("License-Expression") or fields.get("License") or "",
            }


def packages() -> list[Entry]:
    return [*system_packages(), *conda_packages(), *python_packages()]


def source_patches() -> Iterator[Entry]:
    record = HOME / "source-patches.json"
    for entry in json.loads(record.read_bytes())["patches"] if record.exists() else ():
        if entry["status"] == "applied":
            yield {
                "kind": "source",
                **{key: entry[key] for key in ("id", "target", "reason", "upstream", "sha256", "text")},
            }


def runtime_patches() -> Iterator[Entry]:
    from vllm_kiln_plugin.runtime import (  # A base that is being adopted has no plugin yet.
        declarations,
        index,
    )

    for entry in index.read(str(HOME))[0]:
        if not entry.skipped:
            path = declarations.path_of(entry.source(str(HOME)))
            declared = declarations.read_declaration(path)
            about = {"id": entry.id, "reason": declared.reason, "upstream": declared.upstream}
            yield {
                "kind": "runtime",
                "target": entry.modules[0].partition(".")[0],
                "text": importlib.util.decode_source(path.read_bytes()),
                **about,
            }


if __name__ == "__main__":
    release, lock = platform.freedesktop_os_release(), HOME / "lock.json"
    contents = {
        "os": {"name": release["ID"], "version": release.get("VERSION_ID", "")},
        "packages": packages(),
        "base": json.loads(BASE_PACKAGES.read_bytes()) if BASE_PACKAGES.exists() else [],
        "patches": [*source_patches(), *runtime_patches()],
        "lock": json.loads(lock.read_bytes()) if lock.exists() else {},
    }
    print("\n" + json.dumps(contents))
