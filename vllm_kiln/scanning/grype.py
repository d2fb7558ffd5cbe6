"""Run Grype, which does all the matching."""

import json
import re
import shutil
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from pydantic import TypeAdapter

from vllm_kiln.errors import UnavailableError, last_lines
from vllm_kiln.evidence.records import now
from vllm_kiln.evidence.scans import Finding
from vllm_kiln.site.site import Site

_DATABASE_REMEDY = (
    "Run `grype db update`. With no network, bring its archive and run `grype db import FILE`. "
    "scan.max_database_age sets the limit."
)
_EMPTY_SBOM = b'{"bomFormat": "CycloneDX", "specVersion": "1.6", "components": []}'


@dataclass(frozen=True)
class Matches:
    scanner: str
    database_date: datetime
    findings: list[Finding]


def check_grype(site: Site, most_days: int) -> None:
    """A missing scanner or database should not cost a build."""
    run_grype(_EMPTY_SBOM, site, most_days)


def run_grype(sbom: bytes, site: Site, most_days: int) -> Matches:
    if not shutil.which("grype", path=site.environment.get("PATH")):
        raise UnavailableError(
            "A scan needs Grype, which is not on PATH.", "Install `grype` from Anchore or from conda-forge."
        )
    # The policy judges the age. Only by a CPE can Grype match a conda package.
    variables = {"GRYPE_DB_VALIDATE_AGE": "false", "GRYPE_CHECK_FOR_APP_UPDATE": "false"}
    variables |= {"GRYPE_DB_AUTO_UPDATE": "false"} if site.settings.offline_archive else {}
    with site.cache.scratch() as folder:
        (folder / "sbom.json").write_bytes(sbom)
        command = [
            "grype",
            f"sbom:{folder}/sbom.json",
            "--add-cpes-if-none",
            f"--output=json={folder}/found.json",
        ]
        _, output = site.run(command, **variables)  # Its own settings may make a finding its exit code.
        try:
            matches = _read(json.loads((folder / "found.json").read_bytes()))
        except (OSError, ValueError, LookupError, TypeError):
            remedy = (
                _DATABASE_REMEDY if re.search(r"\b(db|database)\b", output) else "Use Grype 0.88 or later."
            )
            raise UnavailableError(f"Grype gave no result:\n{last_lines(output, 4)}", remedy) from None
    if now() - matches.database_date > timedelta(days=most_days):
        problem = f"Grype's database is from {matches.database_date:%Y-%m-%d}, which is more than {most_days} days ago."
        raise UnavailableError(problem, _DATABASE_REMEDY)
    return matches


def _read(report: Any) -> Matches:
    """What Grype's own settings ignore counts too, since only the policy's exceptions are on record."""
    about, matches = report["descriptor"], (*report["matches"], *report.get("ignoredMatches", ()))
    found = {(it.id, it.purl): it for it in map(_finding, matches)}
    built = TypeAdapter(datetime).validate_python(about["db"]["status"]["built"])
    return Matches(f"Grype {about['version']}", built, [found[key] for key in sorted(found)])


def _finding(match: Any) -> Finding:
    vulnerability, package = match["vulnerability"], match["artifact"]
    ids = {vulnerability["id"], *(it["id"] for it in match.get("relatedVulnerabilities", ()))}
    return Finding(
        id=vulnerability["id"],
        aliases=sorted(ids - {vulnerability["id"]}),
        severity=(vulnerability.get("severity") or "unknown").lower(),
        package=package["name"],
        version=package["version"],
        purl=package["purl"],
        fixed_in=vulnerability.get("fix", {}).get("versions") or [],
    )
