"""Print the image's system, conda and Python packages and its patches, as JSON. None of them is imported."""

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
        if not shutil.which(command[0]):
            continue
        # A package manager may be installed without its database. It then fails, and lists nothing.
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        for line in result.stdout.splitlines():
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
    if not record.exists():
        return
    for entry in json.loads(record.read_bytes())["patches"]:
        if entry["status"] == "applied":
            yield {
                "kind": "source",
                **{key: entry[key] for key in ("id", "target", "reason", "upstream", "sha256", "text")},
            }


def runtime_patches() -> Iterator[Entry]:
    # Imported here, because a base that is being adopted has no plugin yet.
    from vllm_kiln_plugin.runtime import declarations, index

    entries = index.read(str(HOME))[0]
    for entry in entries:
        if entry.skipped:
            continue
        path = declarations.path_of(entry.source(str(HOME)))
        declared = declarations.read_declaration(path)
        yield {
            "kind": "runtime",
            "target": entry.modules[0].partition(".")[0],
            "text": importlib.util.decode_source(path.read_bytes()),
            "id": entry.id,
            "reason": declared.reason,
            "upstream": declared.upstream,
        }


def _read_json(file: Path, if_absent: Any) -> Any:
    if not file.exists():
        return if_absent
    return json.loads(file.read_bytes())


if __name__ == "__main__":
    release = platform.freedesktop_os_release()
    contents = {
        "os": {"name": release["ID"], "version": release.get("VERSION_ID", "")},
        "packages": packages(),
        "base": _read_json(BASE_PACKAGES, if_absent=[]),
        "patches": [*source_patches(), *runtime_patches()],
        "lock": _read_json(HOME / "lock.json", if_absent={}),
    }
    print("\n" + json.dumps(contents))
