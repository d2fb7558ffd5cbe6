"""A scan and an image's fixes in the forms that other programs read: SARIF and OpenVEX."""

import json
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from vllm_kiln._util.files import value_sha256
from vllm_kiln.evidence.records import Evidence
from vllm_kiln.evidence.scans import Finding, Scan
from vllm_kiln.scanning.components import IMAGE_QUALIFIER, Part, fixes_in

_SARIF_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
# Code-scanning pages sort by this number, and name a severity after its range.
_SCORES = {"critical": "9.5", "high": "8.0", "medium": "5.5", "low": "2.0"}
# In SARIF a brace starts a placeholder, and a bracket a link.
_ESCAPES = str.maketrans({"{": "{{", "}": "}}", "[": "\\[", "]": "\\]"})
_HELP = "Upgrade the package, patch it, or add an exception to the [scan] table."


def sarif(images: Sequence[Evidence]) -> str:
    """One run for each image that was scanned."""
    runs = [_run(image, image.scan) for image in images if image.scan]
    return json.dumps({"$schema": _SARIF_SCHEMA, "version": "2.1.0", "runs": runs}, indent=1) + "\n"


def _run(image: Evidence, scan: Scan) -> dict[str, Any]:
    """GitHub ignores SARIF's suppressions, so a cleared finding is left out."""
    name, _, version = scan.scanner.partition(" ")
    findings = [finding for finding in scan.findings if finding.status in ("blocking", "open")]
    rules = {finding.id: _rule(finding) for finding in reversed(findings)}
    file = scan.device_file or f"images/{image.device}/device.toml"
    return {
        "tool": {"driver": {"name": name, "version": version, "rules": list(rules.values())}},
        "automationDetails": {"id": f"{image.device}/{image.platform}/"},
        "properties": {"image": image.id, "databaseDate": scan.database_date.isoformat()},
        "results": [_result(finding, file) for finding in findings],
    }


def _rule(finding: Finding) -> dict[str, Any]:
    return {
        "id": finding.id,
        "shortDescription": {"text": finding.id},
        "fullDescription": {"text": f"{', '.join([finding.id, *finding.aliases])} ({finding.severity})"},
        "help": {"text": _HELP.translate(_ESCAPES)},
        "properties": {"security-severity": _SCORES.get(finding.severity, "0.0"), "tags": ["security"]},
    }


def _result(finding: Finding, file: str) -> dict[str, Any]:
    region = {"startLine": 1, "startColumn": 1, "endLine": 1, "endColumn": 2}
    # With no version in it, an alert stays the same one while its package is upgraded.
    fingerprint = value_sha256([finding.id, finding.purl.partition("@")[0], finding.path])
    return {
        "ruleId": finding.id,
        "level": "error" if finding.status == "blocking" else "warning",
        "message": {"text": str(finding).translate(_ESCAPES)},
        "locations": [{"physicalLocation": {"artifactLocation": {"uri": quote(file)}, "region": region}}],
        "partialFingerprints": {"primaryLocationLineHash": fingerprint},
        "properties": {"origin": finding.origin, "purl": finding.purl},
    }


def openvex(sbom: bytes, image: str = "", scan: Scan | None = None) -> bytes | None:
    """None if no patch declares a fix. `image` is REPOSITORY@DIGEST, or the tag in an archive."""
    document = json.loads(sbom)
    statements = []
    for part in document.get("components", ()):
        for fixed, patch in fixes_in(part):
            statement = {
                "vulnerability": _vulnerability(fixed, scan),
                "products": _products(part, image),
                "status": "fixed",
                "status_notes": f"The image has the patch {patch}.",
            }
            statements.append(statement)
    if not statements:
        return None
    vex = {
        "@context": "https://openvex.dev/ns/v0.2.0",
        "@id": f"urn:vllm-kiln:vex:{value_sha256([document['serialNumber'], statements])}",
        "author": "vllm-kiln",
        "timestamp": document["metadata"]["timestamp"],
        "version": 1,
        "statements": statements,
    }
    return json.dumps(vex, indent=1).encode() + b"\n"


def _vulnerability(fixed: str, scan: Scan | None) -> dict[str, Any]:
    """Grype looks a finding up by one id, which for a Python package is not its CVE."""
    aliases: set[str] = set()
    findings = scan.findings if scan else []
    for finding in findings:
        if fixed.upper() in finding.ids:
            aliases.update([finding.id, *finding.aliases])
    aliases.discard(fixed)
    return {"name": fixed, "aliases": sorted(aliases)} if aliases else {"name": fixed}


def _products(part: Part, image: str) -> list[dict[str, Any]]:
    """The package alone is never a product: that would clear it in every image."""
    products: list[dict[str, Any]] = []
    subcomponents = [{"@id": part["purl"].partition("?")[0]}]
    repository, _, digest = image.partition("@")
    if digest:
        purl = f"pkg:oci/{repository.rpartition('/')[2]}@{quote(digest)}"
        hashes = {"sha-256": digest.removeprefix("sha256:")}  # It also fits a copy under another name.
        products.append({"@id": purl, "hashes": hashes, "subcomponents": subcomponents})
    elif image:
        products.append({"@id": image, "subcomponents": subcomponents})
    if f"{IMAGE_QUALIFIER}=" in part["purl"]:  # A scan of the SBOM knows no digest.
        products.append({"@id": part["purl"]})
    return products
