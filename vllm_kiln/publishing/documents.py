"""The documents that go with a published or exported image."""

import json

from pydantic import ValidationError

from vllm_kiln._util.tables import first_problem
from vllm_kiln.errors import PublishError
from vllm_kiln.evidence.records import Evidence
from vllm_kiln.publishing import provenance
from vllm_kiln.registry.documents import Kind

EVIDENCE = Kind("application/vnd.vllm-kiln.evidence.v1+json", "evidence.json")
SBOM = Kind("application/vnd.cyclonedx+json", "sbom.cdx.json")
PROVENANCE = Kind(
    "application/vnd.in-toto+json", "provenance.json", {"in-toto.io/predicate-type": provenance.PREDICATE}
)
VEX = Kind("application/vnd.openvex+json", "openvex.json")
SBOM_IMAGE_ID = "vllm-kiln:image-id"
"""The property by which an SBOM names its image."""


def evidence_document(evidence: Evidence) -> bytes:
    return evidence.unpublished().without_team_texts().model_dump_json(indent=2).encode() + b"\n"


def parse_evidence(content: bytes, name: str) -> Evidence:
    try:
        return Evidence.model_validate_json(content)
    except ValidationError as error:
        problem = f"The evidence {name} cannot be read: {first_problem(error)}."
        raise PublishError(problem, "If a newer vllm-kiln wrote it, upgrade this one.") from None


def sbom_image_id(content: bytes) -> str:
    """Empty for another tool's SBOM, which may be attached as well."""
    try:
        properties = json.loads(content)["metadata"]["component"]["properties"]
        return next((str(entry["value"]) for entry in properties if entry["name"] == SBOM_IMAGE_ID), "")
    except (ValueError, LookupError, TypeError, RecursionError):
        return ""
