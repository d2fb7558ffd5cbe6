"""Judge a scanner's findings by the policy, and by the patches that the image has."""

import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from typing import Any

from packaging.utils import canonicalize_name

from vllm_kiln.errors import PublishError
from vllm_kiln.evidence.records import now
from vllm_kiln.evidence.scans import Finding, Scan, by_origin
from vllm_kiln.scanning.grype import run_grype
from vllm_kiln.site.scan_policy import SEVERITIES, USUAL_AGE, ScanPolicy
from vllm_kiln.site.site import Site

FROM_BASE = {"name": "vllm-kiln:origin", "value": "base"}
"""The property of a package, in the SBOM, that somebody else's base brought."""
_MOST_SHOWN = 20


def scan(sbom: bytes, policy: ScanPolicy, site: Site) -> Scan:
    with site.progress.step("Scan for vulnerabilities", "scan"):
        matches = run_grype(sbom, site, policy.max_database_age or USUAL_AGE)
    parts = {part.get("purl"): part for part in json.loads(sbom).get("components", ())}
    findings = [judged(it, parts.get(it.purl, {}), policy, now().date()) for it in matches.findings]
    findings.sort(key=lambda it: (it.status != "blocking", -_rank(it.severity)))
    return Scan(
        scanner=matches.scanner, database_date=matches.database_date, policy=policy, findings=findings
    )


def judged(finding: Finding, part: Mapping[str, Any], policy: ScanPolicy, today: date) -> Finding:
    """`part` is the package's entry in the SBOM."""
    ids, of_base = (
        {it.upper() for it in (finding.id, *finding.aliases)},
        FROM_BASE in part.get("properties", ()),
    )
    exceptions = [
        it
        for it in policy.exceptions
        if it.id.upper() in ids and canonicalize_name(it.package) in ("", canonicalize_name(finding.package))
    ]
    exception = max(exceptions, key=lambda it: it.expires, default=None)
    if patch := next((patch for fixed, patch in fixes_in(part) if fixed.upper() in ids), None):
        status, reason = "patched", f"the patch {patch} fixes it"
    elif exception and today <= exception.expires:
        status, reason = "excepted", f"{exception.reason} (until {exception.expires})"
    else:
        status = "blocking" if _rank(finding.severity) >= _rank(policy.threshold(of_base=of_base)) else "open"
        reason = f"its exception expired on {exception.expires}" if exception else ""
    return finding.model_copy(
        update={"origin": "base" if of_base else "ours", "status": status, "reason": reason}
    )


def fixes_in(part: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each vulnerability that a patch to this package fixes, with the patch's id."""
    for patch in part.get("pedigree", {}).get("patches", ()):
        yield from ((it["id"], it["name"]) for it in patch["resolves"] if it["type"] == "security")


def refusal(name: str, findings: Sequence[Finding]) -> PublishError:
    lines = [f"{name} has vulnerabilities that the [scan] policy does not allow."]
    for heading, group in by_origin(findings):
        more = [f"  and {len(group) - _MOST_SHOWN} more"] if group[_MOST_SHOWN:] else []
        lines += [heading, *(f"  {it}" for it in group[:_MOST_SHOWN]), *more]
    return PublishError(
        "\n".join(lines),
        "Run `lock --upgrade` and build again, add a patch with a `Fixes:` line, or list an exception with its "
        "reason and expiry under [[scan.exceptions]] (docs/how-to/scan.md).",
    )


def _rank(severity: str) -> int:
    """A finding that nobody has rated yet is below every threshold."""
    return next((rank for rank, known in enumerate(SEVERITIES) if known == severity), -1)
