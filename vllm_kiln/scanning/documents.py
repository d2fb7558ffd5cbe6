"""A scan and an image's fixes in the forms that other programs read: SARIF and OpenVEX."""

import json
from collections.abc import Sequence
from typing import Any

from vllm_kiln._util.files import value_sha256
from vllm_kiln.evidence.records import Evidence
from vllm_kiln.evidence.scans import Finding
from vllm_kiln.scanning.gate import fixes_in

# Code-scanning pages sort by this number, and name a severity after its range.
_SCORES = {"critical": "9.5", "high": "8.0", "medium": "5.5", "low": "2.0"}


def sarif(images: Sequence[Evidence]) -> str:
    """One run for each image that was scanned."""
    runs = []
    for image, scan in ((it, it.scan) for it in images if it.scan):
        name, _, version = scan.scanner.partition(" ")
        rules = {it.id: _rule(it) for it in reversed(scan.findings)}
        runs.append(
            {
                "tool": {"driver": {"name": name, "version": version, "rules": list(rules.values())}},
                "automationDetails": {"id": f"{image.device}/{image.platform}/"},
                "properties": {"image": image.id, "databaseDate": scan.database_date.isoformat()},
                "results": [_result(it, image.device) for it in scan.findings],
            }
        )
    return json.dumps({"version": "2.1.0", "runs": runs}, indent=1) + "\n"


def _rule(finding: Finding) -> dict[str, Any]:
    properties = {"security-severity": _SCORES.get(finding.severity, "0.0"), "tags": ["security"]}
    return {"id": finding.id, "shortDescription": {"text": finding.id}, "properties": properties}


def _result(finding: Finding, device: str) -> dict[str, Any]:
    suppression = {"kind": "external", "status": "accepted", "justification": finding.reason}
    return {
        "ruleId": finding.id,
        "level": "error" if finding.status == "blocking" else "warning",
        # In SARIF a brace starts a placeholder, and a bracket a link.
        "message": {
            "text": str(finding).translate(
                {ord(it): it * 2 for it in "{}"} | {ord(it): f"\\{it}" for it in "[]"}
            )
        },
        "locations": [{"physicalLocation": {"artifactLocation": {"uri": f"{device}/device.toml"}}}],
        "partialFingerprints": {"package/v1": finding.purl.partition("@")[0]},
        "suppressions": [suppression] if finding.status in ("excepted", "patched") else [],
        "properties": {"origin": finding.origin, "purl": finding.purl},
    }


def openvex(sbom: bytes) -> bytes | None:
    """None if no patch declares a fix. The same image always gives the same document."""
    document = json.loads(sbom)
    statements = [
        {
            "vulnerability": {"name": fixed},
            "products": [{"@id": part["purl"]}],
            "status": "fixed",
            "status_notes": f"The image has the patch {patch}.",
        }
        for part in document.get("components", ())
        for fixed, patch in fixes_in(part)
    ]
    about = {
        "@context": "https://openvex.dev/ns/v0.2.0",
        "@id": f"urn:vllm-kiln:vex:{value_sha256([document['serialNumber'], statements])}",
        "author": "vllm-kiln",
        "timestamp": document["metadata"]["timestamp"],
        "version": 1,
    }
    return json.dumps({**about, "statements": statements}, indent=1).encode() + b"\n" if statements else None
