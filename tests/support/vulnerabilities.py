"""A small database of made-up vulnerabilities, for the real Grype. Its updates are switched off."""

import json
import os
import sqlite3
from contextlib import closing
from datetime import datetime, timedelta, timezone

from support.registry import run

IN_VLLM, IN_LIBC, IN_PYTHON, IN_TORCH = (f"CVE-2099-000{number}" for number in range(1, 5))
VLLM_ADVISORY = "GHSA-kiln-test-0001"
# The id, its aliases and severity; then the ecosystem, package and kind of version. glibc is libc6's source.
# With no ecosystem, the package is a CPE's vendor and product.
_ENTRIES = [
    (VLLM_ADVISORY, [IN_VLLM], "critical", "python", "vllm", "python"),
    (IN_LIBC, [], "medium", "deb", "glibc", "deb"),
    (IN_PYTHON, [], "low", "", "python:python", "semver"),
    (IN_TORCH, [], "high", "python", "torch", "python"),
]
# Grype adds the tables and columns that are left out here when it imports the file.
_TABLES = {
    "db_metadata": "build_timestamp datetime, model integer, revision integer, addition integer",
    "blobs": "id integer primary key, value text",
    "providers": "id text primary key",
    "vulnerability_handles": "id integer primary key, name text, status text, provider_id text, blob_id integer",
    "packages": "id integer primary key, ecosystem text, name text",
    "operating_systems": "id integer primary key, name text, release_id text, major_version text, minor_version text, "
    "label_version text, codename text, channel text",
    "affected_package_handles": "id integer primary key, vulnerability_id integer, operating_system_id integer, "
    "package_id integer, blob_id integer",
    "cpes": "id integer primary key, part text, vendor text, product text, edition text, language text, "
    "software_edition text, target_hardware text, target_software text, other text",
    "affected_cpe_handles": "id integer primary key, vulnerability_id integer, cpe_id integer, blob_id integer",
}


def grype_variables(folder):
    return {
        "GRYPE_DB_CACHE_DIR": str(folder / "grype"),
        "GRYPE_DB_AUTO_UPDATE": "false",
        "GRYPE_CHECK_FOR_APP_UPDATE": "false",
    }


def made_up_database(folder, days_old=0, entries=_ENTRIES, unfixed=()):
    """Return the variables that make Grype use it."""
    built = datetime.now(timezone.utc).replace(microsecond=0) - timedelta(days=days_old)
    with closing(sqlite3.connect(folder / "vulnerability.db")) as database, database:

        def add(table, *values):
            return database.execute(
                f"insert into {table} values ({','.join('?' * len(values))})", values
            ).lastrowid

        for table, columns in _TABLES.items():
            database.execute(f"create table {table} ({columns})")
        add("db_metadata", built.isoformat(" "), 6, 1, 0)
        debian = add("operating_systems", None, "debian", "debian", "13", "", "", "trixie", "")
        for provider in ("github", "debian", "nvd"):
            add("providers", provider)
        for name, aliases, severity, ecosystem, package, versions in entries:
            about = {
                "id": name,
                "aliases": aliases,
                "severities": [{"scheme": "CHMLN", "value": severity, "rank": 0}] if severity else [],
            }
            provider = {"python": "github", "deb": "debian", "": "nvd"}[ecosystem]
            entry = add(
                "vulnerability_handles", None, name, "active", provider, add("blobs", None, json.dumps(about))
            )
            ranges = [
                {
                    "version": {"type": versions, "constraint": "< 99999999"},
                    "fix": {"state": "wont-fix"} if name in unfixed else {"version": "99", "state": "fixed"},
                }
            ]
            affected = add("blobs", None, json.dumps({"cves": aliases, "ranges": ranges}))
            if ecosystem:
                system = debian if ecosystem == "deb" else None
                add(
                    "affected_package_handles",
                    None,
                    entry,
                    system,
                    add("packages", None, ecosystem, package),
                    affected,
                )
            else:
                add(
                    "affected_cpe_handles",
                    None,
                    entry,
                    add("cpes", None, "a", *package.split(":"), *[""] * 6),
                    affected,
                )
    variables = grype_variables(folder)
    run("grype", "db", "import", folder / "vulnerability.db", env={**os.environ, **variables})
    return variables
