"""Read back the evidence of a published image or an exported archive, and check it."""

from pathlib import Path

from vllm_kiln.commands.credentials import open_repository, verifier_of
from vllm_kiln.commands.options import VerifyOptions
from vllm_kiln.commands.outputs import page_on_failure, save_page, save_report
from vllm_kiln.commands.workspace import AnyPath, Workspace
from vllm_kiln.errors import PublishError, UsageError
from vllm_kiln.publishing import published
from vllm_kiln.publishing.archive import verify_archive
from vllm_kiln.publishing.listing import release_tag_of
from vllm_kiln.publishing.releases import Release
from vllm_kiln.publishing.signing import Trust
from vllm_kiln.registry.references import parse_image

_PROVENANCE = {True: "belongs to the image", False: "none"}


def verify(workspace: Workspace, subject: AnyPath, options: VerifyOptions) -> Release:
    with page_on_failure(options.html, workspace, options.report):
        path = Path(subject)
        looks_like_an_archive = path.name.endswith((".tar", ".gz", ".tgz")) and ":" not in path.name
        if path.exists() or looks_like_an_archive:
            result = _verify_archive(workspace, path, options)
        else:
            result = _verify_published(workspace, str(subject), options)
    errors = _unmet_level(result, subject, options)
    save_page(options.html, workspace=workspace, images=result.images, errors=errors, releases=[result])
    if errors:
        raise errors[0]
    save_report(options.report, result.images)
    return result


def _unmet_level(result: Release, subject: AnyPath, options: VerifyOptions) -> list[PublishError]:
    errors = []
    for record in result.images:
        if options.require and not record.reaches(options.require):
            problem = f"{subject} has `{record.evidence}` evidence, but `{options.require}` is required."
            errors.append(PublishError(problem, record.limited_by))
    return errors


def _verify_published(workspace: Workspace, name: str, options: VerifyOptions) -> Release:
    site = workspace.site
    reference = parse_image(name)
    trust = Trust.of(verifier_of(options, site), None)
    repository = open_repository(reference, options, site)
    top, images = published.verify(repository, reference, trust)
    evidence = images[0].evidence
    release = None
    if evidence.built_by_kiln:
        release = release_tag_of(repository, top.digest, evidence.device, evidence.labelled_vllm)
    tags = list(dict.fromkeys(filter(None, (reference.tag, release.name if release else ""))))
    return Release(
        "verified",
        f"{reference.repository}@{top.digest}",
        tuple(image.evidence.at(reference.repository, top.digest, tags) for image in images),
        signature="valid on the image and its documents"
        if trust
        else "not checked: give --key or --identity",
        provenance=_PROVENANCE[all(image.provenance for image in images)],
        revision=release.revision if release else None,
        patches=tuple(images[0].patches),
    )


def _verify_archive(workspace: Workspace, path: Path, options: VerifyOptions) -> Release:
    if not path.is_file():
        raise UsageError(f"{path} is no file.", "Give the archive that `export` wrote, or REPO:TAG.")
    if options.key is not None or options.identity is not None:
        raise UsageError("An archive carries no signature.", "Sign the file itself with `cosign sign-blob`.")
    evidence = verify_archive(path, workspace.progress)
    return Release(
        "verified",
        str(path),
        (evidence,),
        signature="none: an archive has checksums only",
        provenance=_PROVENANCE[evidence.has_provenance],
    )
