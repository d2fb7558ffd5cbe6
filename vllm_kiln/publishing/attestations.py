"""An image's provenance, SBOM and VEX as in-toto statements, the form in which other programs take them signed."""

import json
from collections.abc import Sequence
from typing import Any

from vllm_kiln._util.files import value_sha256

Statement = dict[str, Any]


def of_provenance(digest: str, provenance: bytes) -> Statement:
    """For an index, this is what a platform's own statement says, with the index as the subject."""
    statement: Statement = json.loads(provenance)
    statement["subject"][0]["digest"] = _digest_set(digest)
    return statement


def of_sbom(digest: str, sbom: bytes) -> Statement:
    return _statement(digest, "https://cyclonedx.org/bom", json.loads(sbom))


def of_fixes(digest: str, of_platforms: Sequence[bytes | None]) -> Statement | None:
    """What patches fix on every platform. A scanner applies the VEX of an index to whichever one it scans."""
    documents = []
    for content in of_platforms:
        if not content:
            return None
        documents.append(json.loads(content))
    vex = documents[0]
    if len(documents) > 1:
        fixes = _fixes_in_all(documents)
        vex["statements"] = fixes
        vex["@id"] = f"urn:vllm-kiln:vex:{value_sha256([digest, fixes])}"
    return _statement(digest, "https://openvex.dev/ns", vex) if vex["statements"] else None


def _fixes_in_all(documents: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    names_by_document = [set(map(_name, document["statements"])) for document in documents]
    fixed_everywhere = set.intersection(*names_by_document)
    fixes = []
    for document in documents:
        for fix in document["statements"]:
            if _name(fix) in fixed_everywhere and fix not in fixes:
                fixes.append(fix)
    return fixes


def _name(fix: dict[str, Any]) -> str:
    return str(fix["vulnerability"]["name"])


def _statement(digest: str, predicate_type: str, predicate: object) -> Statement:
    return {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{"name": "image", "digest": _digest_set(digest)}],
        "predicateType": predicate_type,
        "predicate": predicate,
    }


def _digest_set(digest: str) -> dict[str, str]:
    return {"sha256": digest.removeprefix("sha256:")}
