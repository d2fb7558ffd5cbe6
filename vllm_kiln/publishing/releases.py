"""Push an image as a candidate, and raise candidates to a release.

Tags are written last, so a run that dies leaves none without its evidence.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Literal

from vllm_kiln.engine.client import Engine
from vllm_kiln.engine.transfers import push_image
from vllm_kiln.errors import PublishError
from vllm_kiln.evidence.records import Evidence, Level
from vllm_kiln.evidence.rules import may_be_released
from vllm_kiln.publishing.gate import Proved
from vllm_kiln.publishing.published import SBOM, Published, attach_evidence, read_published
from vllm_kiln.publishing.signing import Signer, Trust
from vllm_kiln.publishing.tags import Tags
from vllm_kiln.registry.attachments import attach
from vllm_kiln.registry.repository import DOCKER_INDEX, DOCKER_MANIFEST, OCI_INDEX, OciManifest, Repository


@dataclass(frozen=True)
class ReleaseOptions:
    accepts: Level | None = None
    revision: int | None = None
    signer: Signer | None = None
    may_go_back: bool = False
    """Whether the aliases follow an earlier release, as they must after a revert or a rollback."""
    waiver: str | None = None


@dataclass(frozen=True)
class Release:
    """An image and its evidence, in a registry or an archive."""

    status: Literal["candidate", "released", "already released", "verified", "exported"]
    location: str
    """REPOSITORY@DIGEST, or the archive's path."""
    images: tuple[Evidence, ...]
    """One for each platform."""
    held_back: str = ""
    """Why it is only a candidate."""
    signature: str = ""
    """What `verify` found."""

    @property
    def tags(self) -> list[str]:
        return self.images[0].tags


class NotReadyError(PublishError):
    """The candidates are sound, but are not yet a release."""


def release(repository: Repository, images: Sequence[Published], options: ReleaseOptions) -> Release:
    images = sorted((image.cleared(options.waiver) for image in images), key=lambda image: image.platform)
    names, whole, existing = _tags_of(images), _manifest_or_index(images), repository.tags()
    revisions = names.revisions(existing)
    revision, is_new = _choose_revision(repository, names, whole, revisions, options.revision)
    _check_platforms(repository, images, names, is_new)
    _check_evidence(images, options.accepts)

    images = [image if may_be_released(image.evidence) else _accept(image) for image in images]
    if whole.is_index:
        repository.put(whole)
    if options.signer:
        for image in images:
            image.sign(options.signer)
        if whole.is_index:
            options.signer.sign(repository, [whole.digest])
    if is_new:
        _write_once(repository, whole, names.release(revision))

    goes_back = options.may_go_back and not is_new
    aliases = [names.series] if goes_back or revision >= max(revisions, default=0) else []
    aliases += [names.latest] if goes_back or (aliases and names.is_newest_version(existing)) else []
    for alias in aliases:
        if not _points_at(repository, alias, whole):
            repository.put(whole, alias)
    tags = [names.release(revision), *aliases]
    records = tuple(image.evidence.at(repository.name, whole.digest, tags) for image in images)
    return Release("released" if is_new else "already released", f"{repository.name}@{whole.digest}", records)


def _tags_of(images: Sequence[Published]) -> Tags:
    targets = sorted({(image.evidence.device, image.evidence.vllm_version) for image in images})
    platforms = [image.platform for image in images]
    if len(targets) != 1 or len(set(platforms)) != len(platforms):
        listed = (f"{i.evidence.device} with vLLM {i.evidence.vllm_version} for {i.platform}" for i in images)
        raise PublishError(
            f"These are not one release: {'; '.join(listed)}.",
            "Give one image for each platform, all of the same device and vLLM.",
        )
    return Tags(*targets[0])


def _manifest_or_index(images: Sequence[Published]) -> OciManifest:
    if len(images) == 1:
        return images[0].manifest
    entries = [
        image.manifest.descriptor
        | {"platform": dict(zip(("os", "architecture"), image.platform.split("/"), strict=True))}
        for image in images
    ]
    all_docker = all(image.manifest.media_type == DOCKER_MANIFEST for image in images)
    return OciManifest.of(DOCKER_INDEX if all_docker else OCI_INDEX, manifests=entries)


def _points_at(repository: Repository, tag: str, manifest: OciManifest) -> bool:
    found = repository.find(tag)
    return found is not None and found.digest == manifest.digest


def _choose_revision(
    repository: Repository, names: Tags, whole: OciManifest, revisions: Sequence[int], wanted: int | None
) -> tuple[int, bool]:
    """Return the revision, and whether it is new."""
    if wanted and wanted not in revisions:
        return wanted, True
    for revision in [wanted] if wanted else reversed(revisions):
        if _points_at(repository, names.release(revision), whole):
            return revision, False
    if wanted:
        raise _taken_error(repository, names.release(wanted))
    return max(revisions, default=0) + 1, True


def _write_once(repository: Repository, manifest: OciManifest, tag: str) -> None:
    """Look again just before writing: signing took time, and registries have no compare-and-swap."""
    found = repository.find(tag)
    if found is None:
        repository.put(manifest, tag)
    elif found.digest != manifest.digest:
        raise _taken_error(repository, tag)


def _taken_error(repository: Repository, tag: str) -> PublishError:
    return PublishError(
        f"{repository.name}:{tag} is released with other content, and a release never moves.",
        "Run this without --revision, which takes the next free one.",
    )


def _check_platforms(repository: Repository, images: Sequence[Published], names: Tags, is_new: bool) -> None:
    wanted = {platform for image in images for platform in image.evidence.release_platforms}
    reason = f"publish.platforms of {names.device} lists"
    if not wanted and is_new and (latest := repository.find(names.latest)):
        wanted = {str(repository.image_config(image)) for image in repository.images_of(latest)}
        reason = f"{names.latest} now serves"
    if lacking := sorted(wanted - {image.platform for image in images}):
        raise NotReadyError(
            f"There is no image for {', '.join(lacking)}, which {reason}.",
            "Give `promote` the candidate of every platform at once, or list fewer in publish.platforms.",
        )


def _check_evidence(images: Sequence[Published], accepts: Level | None) -> None:
    for image in images:
        evidence = image.evidence
        if not (may_be_released(evidence) or (accepts and evidence.reaches(accepts))):
            where = "On a machine with the card" if evidence.top_evidence == "device" else "First"
            raise NotReadyError(
                f"{evidence.device} has `{evidence.evidence}` evidence, and a release needs `{evidence.top_evidence}`.",
                f"{where}, run `smoke --image {image.name} --require {evidence.top_evidence} --attach`; then "
                f"`promote` it. Or accept the lower level, on record: --accept-evidence {evidence.evidence}",
            )


def _accept(image: Published) -> Published:
    return image.with_record(image.evidence.but(accepted=True))


def publish(
    engine: Engine, proved: Proved, repository: Repository, options: ReleaseOptions, *, candidate_only: bool
) -> Release:
    """Push the image as a candidate with its documents, and release it if it is ready."""
    evidence, progress = proved.evidence, engine.site.progress
    names = Tags(evidence.device, evidence.vllm_version)
    tag = names.candidate(evidence.platform, evidence.inputs or evidence.id)
    with progress.step(f"Push {repository.name}:{tag}", "push"), ThreadPoolExecutor(1) as beside:
        listing = beside.submit(proved.sbom, engine)
        # What is to be signed is pushed now: anyone who can push could have written the earlier manifest.
        manifest = None if options.signer else repository.find(tag)
        if manifest is None or not manifest.is_image(proved.image.id):
            manifest = _pushed(engine, proved, repository, tag)
        sbom = listing.result()
    with progress.step("Attach the evidence and the SBOM", "attach"):
        made = [
            manifest.digest,
            attach(repository, manifest, SBOM, sbom, proved.image.created),
            attach_evidence(repository, manifest, evidence),
        ]
        trust = Trust.of(None, options.signer, *made)
        published = read_published(repository, manifest, trust).cleared(options.waiver)
    record = published.evidence.at(repository.name, manifest.digest, [tag])
    result = Release("candidate", published.name, (record,), "--candidate was given.")
    with progress.step("Sign and tag" if options.signer else "Tag", "tag"):
        try:
            result = result if candidate_only else release(repository, [published], options)
        except NotReadyError as error:
            result = replace(result, held_back=str(error))
        if result.held_back and options.signer:
            published.sign(options.signer)
    own = result.images[0].but(image=evidence.image, inputs=evidence.inputs, layers=proved.layers)
    return replace(result, images=(own,))


def _pushed(engine: Engine, proved: Proved, repository: Repository, tag: str) -> OciManifest:
    digest = push_image(engine, proved.image, repository.name, tag, repository.transport.login)
    manifest = repository.manifest(digest)
    if not manifest.is_image(proved.image.id):
        raise PublishError(
            f"{repository.name}@{digest} arrived, but it is not the tested image {proved.image.id}.",
            "Something renamed images on this engine during the push. Nothing was released; run this again.",
        )
    return manifest
