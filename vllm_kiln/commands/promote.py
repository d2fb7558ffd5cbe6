"""Release candidates by their attached evidence, or move the aliases back to an earlier release."""

from collections.abc import Sequence
from dataclasses import replace

from vllm_kiln.commands.comparison_gate import ComparisonGate
from vllm_kiln.commands.credentials import open_repository, verifier_of
from vllm_kiln.commands.options import PromoteOptions
from vllm_kiln.commands.outputs import save_report
from vllm_kiln.commands.publish import release_options
from vllm_kiln.commands.scan_gate import gate_of, pass_gate, recorded_policy
from vllm_kiln.commands.workspace import Workspace
from vllm_kiln.errors import PublishError, UsageError
from vllm_kiln.publishing.comparisons import missing_comparison
from vllm_kiln.publishing.published import Published, verify
from vllm_kiln.publishing.releases import Release, ReleaseOptions, release
from vllm_kiln.publishing.signing import Trust
from vllm_kiln.publishing.tags import Tags, looks_like_a_release
from vllm_kiln.registry.references import Reference, parse_image
from vllm_kiln.registry.repository import Repository


def promote(workspace: Workspace, candidates: Sequence[str], options: PromoteOptions) -> Release:
    site = workspace.site
    references = [parse_image(candidate) for candidate in candidates]
    if len({reference.repository for reference in references}) != 1:
        raise UsageError("The candidates are in different repositories.", "Push every platform to one.")
    releasing = release_options(options, site)
    verifier = verifier_of(options, site)
    if releasing.signer and not (releasing.signer.verifier or verifier):
        raise UsageError(
            "--sign-keyless signs only what is signed already, and needs to know by whom.",
            "Give --identity and --issuer of the job that published the candidate, or its --key.",
        )
    repository = open_repository(references[0], options, site)
    trust = Trust.of(verifier, releasing.signer)
    with site.progress.step("Read the evidence", "verify"):
        images = _read_candidates(repository, references, trust)
    _refuse_foreign_images(images)

    is_rollback = all(looks_like_a_release(reference.tag) for reference in references)
    releasing = replace(releasing, is_rollback=is_rollback)
    # A rollback must not wait for a scanner. Several images together make a new release.
    if not is_rollback or len(set(map(str, references))) > 1:
        images = _scan_again(workspace, images, options, releasing)
        gate = ComparisonGate(workspace, options, repository)
        images = [_with_accepted_changes(image, gate, releasing) for image in images]
    with site.progress.step("Sign and tag" if releasing.signer else "Tag", "tag"):
        result = release(repository, images, releasing)
    save_report(options.report, result.images)
    if is_rollback and releasing.may_go_back:
        _check_aliases_moved(result)
    return result


def _read_candidates(
    repository: Repository, references: Sequence[Reference], trust: Trust | None
) -> list[Published]:
    """An image that is named twice counts once."""
    by_name = {}
    for reference in references:
        _, images = verify(repository, reference, trust)
        for image in images:
            by_name[image.name] = image
    return list(by_name.values())


def _refuse_foreign_images(images: Sequence[Published]) -> None:
    for image in images:
        if not all(record.built_by_kiln for record in image.trusted.values()):
            raise PublishError(
                f"vllm-kiln did not build {image.name}, so it has no release tags to give it.",
                "Tag it yourself, or build it through base.dockerfile (docs/guides/dockerfile.md).",
            )


def _scan_again(
    workspace: Workspace, images: list[Published], options: PromoteOptions, releasing: ReleaseOptions
) -> list[Published]:
    """Days may have passed since the candidate was pushed."""
    images = [image.cleared(releasing.waiver, releasing.signer) for image in images]
    records = []
    for image in images:
        record = image.evidence
        gate = gate_of(workspace, record.device, recorded_policy(record))
        if gate.policy.is_on:
            record = record.but(scan=gate.scan(image.sbom(), workspace.site))
        records.append(record)
    pass_gate(records, options)
    return [
        image if record == image.evidence else image.with_record(record, releasing.signer)
        for image, record in zip(images, records, strict=True)
    ]


def _with_accepted_changes(image: Published, gate: ComparisonGate, releasing: ReleaseOptions) -> Published:
    evidence = image.evidence
    comparisons = [gate.accepting(comparison, evidence) for comparison in evidence.comparisons]
    if missing := missing_comparison(image.repository, image.manifest, evidence):
        missing = gate.accepting(missing, evidence)
        comparisons += [] if missing.blocking else [missing]
    if comparisons == evidence.comparisons:
        return image
    return image.with_record(evidence.but(comparisons=comparisons), releasing.signer)


def _check_aliases_moved(result: Release) -> None:
    tags = Tags(result.images[0].device, result.images[0].labelled_vllm)
    if result.left and not {tags.series, tags.latest} <= set(result.tags):
        raise PublishError(
            "\n".join(["The aliases were not all moved back.", *result.left]),
            "Deploy that release by its own tag, or exempt the aliases from the registry's rule.",
        )
