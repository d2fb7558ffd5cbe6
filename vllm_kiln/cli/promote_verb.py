from __future__ import annotations

import argparse

from vllm_kiln.ci.job_summary import write_job_summary
from vllm_kiln.cli import outcomes, registry_access
from vllm_kiln.cli.terminal import Terminal
from vllm_kiln.errors import UsageError
from vllm_kiln.publishing.releases import ReleaseOptions, release
from vllm_kiln.publishing.signing import Trust
from vllm_kiln.publishing.verifying import verify
from vllm_kiln.registry.references import parse_image
from vllm_kiln.site.settings import activate_site


def run(arguments: argparse.Namespace) -> int:
    references, site, terminal = list(map(parse_image, arguments.references)), activate_site(), Terminal()
    if len({reference.repository for reference in references}) > 1:
        raise UsageError("The candidates are in different repositories.", "Push every platform to one.")
    outcomes.check_report_path(arguments)
    signer, verifier = registry_access.signer(arguments), registry_access.verifier(arguments)
    if signer and not (signer.verifier or verifier):
        raise UsageError(
            "--sign-keyless signs only what is signed already, and needs to know by whom.",
            "Give --identity and --issuer of the job that published the candidate, or its --key.",
        )
    trust = Trust.of(verifier, signer)
    repository = registry_access.open_repository(references[0], arguments, site)
    with terminal.step("Read the evidence", "verify"):
        images = {i.manifest.digest: i for each in references for i in verify(repository, each, trust)[1]}
    options = ReleaseOptions(
        arguments.accept_evidence, arguments.revision, signer, not arguments.forward_only, arguments.waive
    )
    with terminal.step("Sign and tag" if signer else "Tag", "tag"):
        released = release(repository, list(images.values()), options)
    place = {"repository": repository.name, "digest": released.digest, "tags": list(released.tags)}
    records = [image.evidence.model_copy(update=place) for image in released.images]
    for record in records:
        print(outcomes.published_summary("released" if released.is_new else "already released", record, {}))
    outcomes.save_report(arguments, records)
    write_job_summary(records)
    return 0
