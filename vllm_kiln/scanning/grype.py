"""Run Grype, which does all the matching."""

import json
import re
import shutil
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from packaging.version import Version
from pydantic import TypeAdapter

from vllm_kiln.errors import UnavailableError, last_lines
from vllm_kiln.evidence.records import now
from vllm_kiln.evidence.scans import Finding
from vllm_kiln.site.site import Site

# Older ones miss packages whose source has another name, or whose version has a label such as +cpu.
_OLDEST = Version("0.108")
_VERSION_REMEDY = f"Use Grype {_OLDEST} or later."
_DATABASE_REMEDY = (
    "Run `grype db update`. With no network, bring its archive and run `grype db import FILE`. "
    "scan.max_database_age sets the limit."
)
_EMPTY_SBOM = b'{"bomFormat": "CycloneDX", "specVersion": "1.6", "components": []}'
# The policy judges the database's age. Only by a CPE can Grype match a conda package.
_VARIABLES = {
    "GRYPE_DB_VALIDATE_AGE": "false",
    "GRYPE_CHECK_FOR_APP_UPDATE": "false",
    "GRYPE_MATCH_STOCK_USING_CPES": "true",
}
# The packages that Grype's built-in rules name. They hold the kernel's headers, and a container runs no kernel.
_KERNEL_HEADERS = ("kernel-headers", "linux(-.*)?-headers-.*", "linux-libc-dev", "linux-kbuild-.*")


@dataclass(frozen=True)
class Matches:
    scanner: str
    database_date: datetime
    findings: list[Finding]
    in_kernel_headers: int
    """How many matches were left out."""
    distribution: str
    """As NAME@VERSION. It is empty if Grype does not know the image's."""


def check_grype(site: Site, most_days: int) -> None:
    """A missing scanner or database should not cost a build."""
    run_grype(_EMPTY_SBOM, site, most_days)


def run_grype(sbom: bytes, site: Site, most_days: int) -> Matches:
    if not shutil.which("grype", path=site.environment.get("PATH")):
        raise UnavailableError(
            "A scan needs Grype, which is not on PATH.", "Install `grype` from Anchore or from conda-forge."
        )
    variables = dict(_VARIABLES)
    if site.settings.offline_archive:
        variables["GRYPE_DB_AUTO_UPDATE"] = "false"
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
            matches = _read_report(json.loads((folder / "found.json").read_bytes()))
        except (OSError, ValueError, LookupError, TypeError):
            remedy = _DATABASE_REMEDY if re.search(r"\b(db|database)\b", output) else _VERSION_REMEDY
            raise UnavailableError(f"Grype gave no result:\n{last_lines(output, 4)}", remedy) from None
    if now() - matches.database_date > timedelta(days=most_days):
        problem = f"Grype's database is from {matches.database_date:%Y-%m-%d}, which is more than {most_days} days ago."
        raise UnavailableError(problem, _DATABASE_REMEDY)
    return matches


def has_data_for(distribution: str, site: Site) -> bool:
    """A scan is silent about a distribution that the database lacks, but a search fails."""
    if not distribution:
        return False
    command = ["grype", "db", "search", f"--distro={distribution}", "--pkg=no-such-package"]
    exit_code, _ = site.run(command, **_VARIABLES, GRYPE_DB_AUTO_UPDATE="false")
    return exit_code == 0


def _read_report(report: Any) -> Matches:
    """What the user's Grype settings ignore counts too, since only the policy's exceptions are on record."""
    about = report["descriptor"]
    if Version(about["version"]) < _OLDEST:
        problem = f"Grype {about['version']} is too old: it can miss vulnerabilities without saying so."
        raise UnavailableError(problem, _VERSION_REMEDY)
    ignored = report.get("ignoredMatches", ())
    counted = [match for match in ignored if not _is_in_kernel_headers(match)]
    found = {}
    for match in [*report["matches"], *counted]:
        finding = _finding(match)
        found[finding.id, finding.purl] = finding
    return Matches(
        scanner=f"Grype {about['version']}",
        database_date=TypeAdapter(datetime).validate_python(about["db"]["status"]["built"]),
        findings=[found[key] for key in sorted(found)],
        in_kernel_headers=len(ignored) - len(counted),
        distribution=_distribution(report["distro"]),
    )


def _is_in_kernel_headers(ignored_match: Any) -> bool:
    return any(_is_kernel_rule(rule) for rule in ignored_match["appliedIgnoreRules"])


def _is_kernel_rule(rule: Any) -> bool:
    package = rule.get("package", {})
    return rule.get("match-type") == "exact-indirect-match" and package.get("name") in _KERNEL_HEADERS


def _distribution(distro: Any) -> str:
    if not (distro["name"] and distro["version"]):
        return ""
    major_and_minor = distro["version"].split(".")[:2]
    return f"{distro['name']}@{'.'.join(major_and_minor)}"


def _finding(match: Any) -> Finding:
    vulnerability = match["vulnerability"]
    package = match["artifact"]
    related = {entry["id"] for entry in match.get("relatedVulnerabilities", ())}
    fix = vulnerability.get("fix", {})
    return Finding(
        id=vulnerability["id"],
        aliases=sorted(related - {vulnerability["id"]}),
        severity=(vulnerability.get("severity") or "unknown").lower(),
        package=package["name"],
        version=package["version"],
        purl=package["purl"],
        fixed_in=fix.get("versions") or [],
        fix_state=fix.get("state", ""),
    )
