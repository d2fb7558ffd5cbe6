"""Test any image, and with `--attach` add the evidence to it in its registry."""

from dataclasses import replace

from vllm_kiln._util.masking import redact_arguments
from vllm_kiln.commands.comparison_gate import ComparisonGate, gate_error
from vllm_kiln.commands.credentials import login_of, open_repository, signer_of
from vllm_kiln.commands.judging import judge_run
from vllm_kiln.commands.options import SmokeTestOptions
from vllm_kiln.commands.outputs import page_on_failure, save_page, save_report
from vllm_kiln.commands.workspace import Workspace
from vllm_kiln.devices.device import Device
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.connecting import connect
from vllm_kiln.errors import KilnError, UsageError
from vllm_kiln.evidence.records import Evidence
from vllm_kiln.oci.manifests import OciManifest
from vllm_kiln.proving.history import History
from vllm_kiln.proving.prove import Proof, prove
from vllm_kiln.publishing import attestations
from vllm_kiln.publishing.documents import SBOM
from vllm_kiln.publishing.published import attach_evidence, fetch_published
from vllm_kiln.publishing.refusals import rehearsal_error
from vllm_kiln.publishing.registry_tags import image_to_test
from vllm_kiln.publishing.sbom import full_sbom_of
from vllm_kiln.publishing.signing import Signer
from vllm_kiln.registry.attachments import attach
from vllm_kiln.registry.references import names_a_registry, parse_image
from vllm_kiln.registry.repository import Repository


def smoke(workspace: Workspace, name: str, options: SmokeTestOptions) -> Evidence:
    with page_on_failure(options.html, workspace, options.report):
        evidence = _smoke(workspace, name, options)
    save_page(options.html, workspace=workspace, images=[evidence])
    return evidence


def _smoke(workspace: Workspace, name: str, options: SmokeTestOptions) -> Evidence:
    if not options.attach and (options.sign_key or options.sign_keyless):
        raise UsageError("Only attached evidence is signed.", "Add --attach.")
    if options.run and options.no_weights:
        raise UsageError("--run needs a server that has the model's weights.", "Drop it, or --no-weights.")
    redact_arguments(list(options.vllm_arguments))
    device = workspace.catalog.one(options.device) if options.device else None
    options.team_checks()  # A bad file is refused before the image is fetched.
    login = login_of(options)
    engine = connect(workspace.site)
    workspace.progress.timings.clear()
    if options.attach:
        proof = _test_and_attach(workspace, engine, name, options, device)
    else:
        gate = _checked_gate(ComparisonGate(workspace, options), engine)
        proof = _test(engine, image_to_test(engine, name, login), options, device, gate)
    if proof.error:
        raise proof.error
    return proof.evidence


def _checked_gate(gate: ComparisonGate, engine: Engine) -> ComparisonGate:
    gate.check(None)
    gate.find_typed_image(engine)
    return gate


def _test(
    engine: Engine, image: Image, options: SmokeTestOptions, device: Device | None, gate: ComparisonGate
) -> Proof:
    find_device = gate.workspace.find_device
    proof = prove(
        engine, image, options, device=device, no_weights=options.no_weights, find_device=find_device
    )
    proof = judge_run(engine, proof, require=options.require, waiver=options.waive)
    if not proof.error:
        evidence = gate.add_comparisons(engine, proof.evidence, only_typed=not options.attach)
        proof = Proof(evidence, gate_error(evidence))
    save_report(options.report, [proof.evidence])
    return proof


def _test_and_attach(
    workspace: Workspace, engine: Engine, name: str, options: SmokeTestOptions, device: Device | None
) -> Proof:
    if not names_a_registry(name) and "@" not in name:
        raise UsageError(
            f"--attach needs an image in a registry, and {name} names none.",
            "Give --image HOST/PATH@DIGEST, as `publish` printed it.",
        )
    reference = parse_image(name)
    signer = signer_of(options, engine.site)
    repository = open_repository(reference, options, engine.site)
    repository.check_writable()
    manifest, image = fetch_published(engine, repository, reference)
    gate = _checked_gate(ComparisonGate(workspace, options, repository), engine)
    proof = _test(engine, image, options, device, gate)
    try:
        if proof.evidence.rehearsal:
            raise rehearsal_error(name)
        # `verify` also asks for an SBOM, and no `publish` has attached one to somebody else's image.
        sbom = None if proof.evidence.built_by_kiln else full_sbom_of(engine, image, device)
        _attach(engine, repository, manifest, image, proof.evidence, sbom, signer)
    except KilnError as error:
        error.evidence = proof.evidence
        raise
    evidence = proof.evidence.at(repository.name, manifest.digest)
    save_report(options.report, [evidence])
    return replace(proof, evidence=evidence)


def _attach(
    engine: Engine,
    repository: Repository,
    manifest: OciManifest,
    image: Image,
    evidence: Evidence,
    sbom: bytes | None,
    signer: Signer | None,
) -> None:
    progress = engine.site.progress
    verdict = History(engine.site.cache).verdict(image.id)
    with progress.step(f"Attach the evidence to {repository.name}@{manifest.digest}", "attach"):
        # This machine's failures are attached first: they are what keeps the candidate from being promoted.
        digests = [attach_evidence(repository, manifest, failure) for failure in verdict.unanswered]
        if verdict.damaged:
            raise verdict.damaged[0]
        digests.append(attach_evidence(repository, manifest, evidence.but(held="")))
        if sbom:
            digests.append(attach(repository, manifest, SBOM, sbom, image.created))
        if signer:
            signer.sign(repository, dict.fromkeys(digests))
        if signer and sbom:
            statement = attestations.of_sbom(manifest.digest, sbom)
            for warning in signer.sign_image(repository, manifest, [statement]):
                progress.note(f"warning: {warning}")
