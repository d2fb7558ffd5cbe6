from __future__ import annotations

import argparse
from pathlib import Path

from vllm_kiln.ci.job_summary import write_job_summary
from vllm_kiln.cli import outcomes, registry_access
from vllm_kiln.cli.terminal import Terminal
from vllm_kiln.errors import PublishError, UsageError
from vllm_kiln.evidence import ImageEvidence
from vllm_kiln.publishing.archive_checks import verify_archive
from vllm_kiln.publishing.signing import Trust
from vllm_kiln.publishing.verifying import verify
from vllm_kiln.registry.references import parse_image
from vllm_kiln.site.settings import activate_site


def run(arguments: argparse.Namespace) -> int:
    outcomes.check_report_path(arguments)
    path = Path(arguments.reference)
    is_file = path.exists() or (path.name.endswith((".tar", ".gz", ".tgz")) and ":" not in path.name)
    records, signature = _archive(path, arguments) if is_file else _published(arguments)
    for record in records:
        if arguments.require and not record.reaches(arguments.require):
            raise PublishError(
                f"{arguments.reference} has `{record.evidence}` evidence, but `{arguments.require}` is required.",
                record.limited_by,
            )
    for record in records:
        print(outcomes.published_summary("verified", record, {"SBOM": "matches", "Signature": signature}))
    outcomes.save_report(arguments, records)
    write_job_summary(records)
    return 0


def _archive(path: Path, arguments: argparse.Namespace) -> tuple[list[ImageEvidence], str]:
    if not path.is_file():
        raise UsageError(f"{path} is no file.", "Give the archive that `export` wrote, or REPO:TAG.")
    if arguments.key is not None or arguments.identity is not None:
        raise UsageError("An archive carries no signature.", "Sign the file itself with `cosign sign-blob`.")
    return [verify_archive(path, Terminal())], "none: an archive has checksums only"


def _published(arguments: argparse.Namespace) -> tuple[list[ImageEvidence], str]:
    reference, site = parse_image(arguments.reference), activate_site()
    verifier = registry_access.verifier(arguments)
    repository = registry_access.open_repository(reference, arguments, site)
    whole, images = verify(repository, reference, Trust.of(verifier, None))
    place = {
        "repository": repository.name,
        "digest": whole.digest,
        "tags": [reference.tag] * bool(reference.tag),
    }
    signature = (
        "valid on the image, evidence and SBOM" if verifier else "not checked: give --key or --identity"
    )
    return [image.evidence.model_copy(update=place) for image in images], signature
