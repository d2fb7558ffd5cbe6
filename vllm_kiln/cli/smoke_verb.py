from __future__ import annotations

import argparse

import docker

from vllm_kiln.ci.job_summary import write_job_summary
from vllm_kiln.cli import outcomes, registry_access
from vllm_kiln.cli.terminal import Terminal
from vllm_kiln.engine.client import connect, engine_platform
from vllm_kiln.engine.latest_tag import held_image
from vllm_kiln.engine.pulling import local_image, pull_image
from vllm_kiln.errors import UsageError
from vllm_kiln.evidence import ImageEvidence
from vllm_kiln.local_records import local_verdict
from vllm_kiln.proving import prove, with_history
from vllm_kiln.publishing.fetching import fetch_published
from vllm_kiln.publishing.gate import rehearsal_error
from vllm_kiln.publishing.published import attach_evidence
from vllm_kiln.registry.references import names_a_registry, parse_image
from vllm_kiln.site.settings import Site, activate_site
from vllm_kiln.smoke.options import SmokeOptions


def run(arguments: argparse.Namespace) -> int:
    options = outcomes.smoke_options(arguments, reuse=False)
    if not arguments.attach and (arguments.sign_key or arguments.sign_keyless):
        raise UsageError("Only attached evidence is signed.", "Add --attach.")
    site, terminal, login = activate_site(), Terminal(), registry_access.given_login(arguments)
    client = connect()
    if arguments.attach:
        return _prove_and_attach(client, arguments, options, site, terminal)
    image = local_image(client, arguments.image, site) or held_image(client, arguments.image)
    image = image or pull_image(
        client, arguments.image, engine_platform(client), site, terminal, login.for_engine if login else None
    )
    evidence = with_history(client, prove(client, image, options, terminal), arguments.waive)
    return _conclude(evidence, arguments, terminal)


def _prove_and_attach(
    client: docker.DockerClient,
    arguments: argparse.Namespace,
    options: SmokeOptions,
    site: Site,
    terminal: Terminal,
) -> int:
    if not names_a_registry(arguments.image) and "@" not in arguments.image:
        raise UsageError(
            f"--attach needs an image in a registry, and {arguments.image} names none.",
            "Give --image HOST/PATH@DIGEST, as `publish` printed it.",
        )
    reference, signer = parse_image(arguments.image), registry_access.signer(arguments)
    repository = registry_access.open_repository(reference, arguments, site)
    repository.check_writable()
    manifest, image = fetch_published(client, repository, reference, site, terminal)
    evidence = with_history(client, prove(client, image, options, terminal), arguments.waive)
    exit_code = _conclude(evidence, arguments, terminal)
    if evidence.rehearsal:
        raise rehearsal_error(arguments.image)
    # This machine's failures are attached first: they are what keeps the candidate from being promoted.
    verdict = local_verdict(image.id)
    with terminal.step(f"Attach the evidence to {repository.name}@{manifest.digest}", "attach"):
        digests = [attach_evidence(repository, manifest, failure) for failure in verdict.unanswered]
        if verdict.damaged:
            raise verdict.damaged[0]
        digests.append(attach_evidence(repository, manifest, evidence.model_copy(update={"held": ""})))
        if signer:
            signer.sign(repository, dict.fromkeys(digests))
    outcomes.save_report(
        arguments, [evidence.model_copy(update={"repository": repository.name, "digest": manifest.digest})]
    )
    return exit_code


def _conclude(evidence: ImageEvidence, arguments: argparse.Namespace, terminal: Terminal) -> int:
    exit_code = outcomes.conclude(evidence, arguments, terminal.timings)
    outcomes.save_report(arguments, [evidence])
    write_job_summary([evidence])
    return exit_code
