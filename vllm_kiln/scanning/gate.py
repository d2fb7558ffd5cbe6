"""Judge a scanner's findings by the policy, and by the patches that the image has."""

import json
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from packaging.utils import canonicalize_name

from vllm_kiln.errors import PublishError
from vllm_kiln.evidence.records import now
from vllm_kiln.evidence.scans import Finding, Scan, by_origin
from vllm_kiln.scanning.components import (
    FOUND_AT,
    FROM_BASE,
    Part,
    add_nvd_names,
    fixes_in,
    kind_of,
    values_of,
)
from vllm_kiln.scanning.grype import has_data_for, run_grype
from vllm_kiln.scanning.syft import is_listed_by_syft
from vllm_kiln.site.scan_policy import SEVERITIES, USUAL_AGE, ScanException, ScanPolicy
from vllm_kiln.site.site import Site

UNSCANNED_OS = "UNSCANNED-OS"
"""The id of the finding that stands for all the system packages of a distribution that Grype has no data for."""
UNSCANNED_BUNDLES = "UNSCANNED-BUNDLES"
"""The id of the finding that stands for all that is bundled inside packages, which only Syft lists."""
_SYSTEM_KINDS = ("deb", "rpm", "apk")
_WITHOUT_A_FIX = ("not-fixed", "wont-fix")
_MOST_SHOWN = 20


def scan(sbom: bytes, policy: ScanPolicy, site: Site, device_file: str = "") -> Scan:
    document = json.loads(sbom)
    parts = document.get("components", [])
    add_nvd_names(parts)  # An SBOM of an earlier release lacks them.
    by_purl = {part.get("purl"): part for part in parts}
    system = [part for part in parts if kind_of(part) in _SYSTEM_KINDS]
    today = now().date()
    with site.progress.step("Scan for vulnerabilities", "scan"):
        matches = run_grype(json.dumps(document).encode(), site, policy.max_database_age or USUAL_AGE)
        findings = [
            judge_finding(found, by_purl.get(found.purl, {}), policy, today) for found in matches.findings
        ]
        if system and not has_data_for(matches.distribution, site):
            findings.append(_unscanned_os(parts, system, policy, today))
    if policy.is_on and not is_listed_by_syft(document):
        findings.append(_unscanned_bundles(policy, today))
    findings.sort(key=lambda finding: (finding.status != "blocking", -_rank(finding, policy)))
    left_out = []
    if matches.in_kernel_headers:
        left_out.append(f"{matches.in_kernel_headers} of the kernel's findings, matched through its headers")
    if not is_listed_by_syft(document):
        left_out.append("what is bundled inside packages, because the SBOM was made without Syft")
    return Scan(
        scanner=matches.scanner,
        database_date=matches.database_date,
        policy=policy,
        findings=findings,
        left_out=left_out,
        device_file=device_file,
    )


def _unscanned_os(parts: Sequence[Part], system: Sequence[Part], policy: ScanPolicy, today: date) -> Finding:
    """Any of those packages could have a critical finding, so the strictest limit among them applies."""
    distribution = next((part for part in parts if part.get("type") == "operating-system"), {})
    finding = Finding(
        id=UNSCANNED_OS,
        severity="critical",
        package=distribution.get("name", "the OS"),
        version=distribution.get("version", ""),
        purl="",
    )
    strictest = min(system, key=lambda part: SEVERITIES.index(policy.threshold(of_base=_is_of_base(part))))
    properties = [FROM_BASE] if _is_of_base(strictest) else []
    finding = judge_finding(finding, {"properties": properties}, policy, today)
    reason = f"Grype has no data for this distribution, so {len(system)} system packages were not checked"
    if finding.reason:
        reason += f"; {finding.reason}"
    if finding.status == "blocking":
        reason += f". To accept that, {_how_to_except(finding)}"
    return finding.model_copy(update={"reason": reason})


def _unscanned_bundles(policy: ScanPolicy, today: date) -> Finding:
    """Any package that is bundled inside another could have a critical finding."""
    finding = Finding(
        id=UNSCANNED_BUNDLES, severity="critical", package="bundled packages", version="", purl=""
    )
    finding = judge_finding(finding, {}, policy, today)
    reason = "the SBOM was made without Syft, so they were not checked"
    if finding.reason:
        reason += f"; {finding.reason}"
    if finding.status == "blocking":
        reason += f". Publish the image again with Syft installed, or {_how_to_except(finding)}"
    return finding.model_copy(update={"reason": reason})


def _how_to_except(finding: Finding) -> str:
    return f'add {{ id = "{finding.id}", reason = "WHY", expires = YYYY-MM-DD }} to scan.exceptions'


def judge_finding(finding: Finding, part: Mapping[str, Any], policy: ScanPolicy, today: date) -> Finding:
    """`part` is the package's entry in the SBOM."""
    status, reason = _status_and_reason(finding, part, policy, today)
    update = {
        "origin": "base" if _is_of_base(part) else "ours",
        "path": "".join(values_of(part, FOUND_AT)),
        "status": status,
        "reason": reason,
    }
    return finding.model_copy(update=update)


def _status_and_reason(
    finding: Finding, part: Mapping[str, Any], policy: ScanPolicy, today: date
) -> tuple[str, str]:
    for fixed, patch in fixes_in(part):
        if fixed.upper() in finding.ids:
            return "patched", f"the patch {patch} fixes it"
    exception = _exception_for(finding, policy)
    if exception and today <= exception.expires:
        return "excepted", f"{exception.reason} (until {exception.expires})"
    reasons = [f"its exception expired on {exception.expires}"] if exception else []
    if _rank(finding, policy) < SEVERITIES.index(policy.threshold(of_base=_is_of_base(part))):
        return "open", "; ".join(reasons)
    if finding.fix_state in _WITHOUT_A_FIX:
        if policy.only_fixed:
            return "open", "no fix exists, and scan.only_fixed is set"
        reasons.append("no fix exists (scan.only_fixed = true lets such findings pass)")
    if finding.severity not in SEVERITIES and not policy.unrated_as:
        reasons.append('nobody has rated it, so it counts as critical (scan.unrated_as = "low" changes that)')
    if not (policy.fail_on or _is_of_base(part)):
        reasons.append('scan.base_fail_on is its limit too (scan.fail_on = "critical" sets its own)')
    return "blocking", "; ".join(reasons)


def _exception_for(finding: Finding, policy: ScanPolicy) -> ScanException | None:
    packages = ("", canonicalize_name(finding.package))
    fitting = [
        exception
        for exception in policy.exceptions
        if exception.id.upper() in finding.ids and canonicalize_name(exception.package) in packages
    ]
    return max(fitting, key=lambda exception: exception.expires, default=None)


def _is_of_base(part: Mapping[str, Any]) -> bool:
    return FROM_BASE in part.get("properties", ())


def _rank(finding: Finding, policy: ScanPolicy) -> int:
    ranks: dict[str, int] = {severity: rank for rank, severity in enumerate(SEVERITIES)}
    return ranks.get(finding.severity, ranks[policy.unrated_as or "critical"])


def refusal(name: str, findings: Sequence[Finding]) -> PublishError:
    lines = [f"{name} has vulnerabilities that the [scan] policy does not allow."]
    for heading, group in by_origin(findings):
        lines.append(heading)
        lines += [f"  {finding}" for finding in group[:_MOST_SHOWN]]
        if len(group) > _MOST_SHOWN:
            lines.append(f"  and {len(group) - _MOST_SHOWN} more")
    return PublishError(
        "\n".join(lines),
        "Run `lock --upgrade` and build again, add a patch with a `Fixes:` line, or list an exception with its "
        "reason and expiry under [[scan.exceptions]] (docs/reference/security.md).",
    )
