"""Push an image as a candidate, and raise candidates to a release.

Tags are written last, so a run that dies leaves none without its evidence.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from vllm_kiln.engine.client import Engine
from vllm_kiln.engine.transfers import push_image
from vllm_kiln.errors import PublishError
from vllm_kiln.evidence.records import Evidence, Level
from vllm_kiln.evidence.rules import may_be_released
from vllm_kiln.oci.manifests import DOCKER_INDEX, DOCKER_MANIFEST, OCI_INDEX, OciManifest
from vllm_kiln.publishing.gate import Proved
from vllm_kiln.publishing.ordering import Origin, origin_at
from vllm_kiln.publishing.published import (
    PROVENANCE,
    SBOM,
    VEX,
    Published,
    attach_evidence,
    read_published,
    statements_about,
)
from vllm_kiln.publishing.signing import Signer, Trust, served
from vllm_kiln.publishing.tags import Tags
from vllm_kiln.registry.attachments import attach
from vllm_kiln.registry.repository import Repository, WithheldError
from vllm_kiln.registry.transport import RefusedError
from vllm_kiln.scanning.documents import openvex


@dataclass(frozen=True)
class ReleaseOptions:
    accepts: Level | None = None
    revision: int | None = None
    signer: Signer | None = None
    may_go_back: bool = False
    """Whether the aliases may return to an earlier release, after a revert or in a rollback."""
    waiver: str | None = None
    is_rollback: bool = False
    """The user named a release by its tag, so the aliases move to it however old it is."""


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
    provenance: str = ""
    """What `verify` found of each."""

    @property
    def tags(self) -> list[str]:
        return self.images[0].tags

    @property
    def left(self) -> list[str]:
        """What was not done, such as moving an alias."""
        return self.images[0].left


class NotReadyError(PublishError):
    """The candidates are sound, but are not yet a release."""


def release(repository: Repository, images: Sequence[Published], options: ReleaseOptions) -> Release:
    signer = options.signer
    images = sorted((image.cleared(options.waiver, signer) for image in images), key=lambda it: it.platform)
    names, forms, existing = _tags_of(images), _manifest_or_indexes(images), repository.tags()
    revisions = names.revisions(existing)
    revision, released = _choose_revision(repository, names, forms, revisions, options.revision)
    _check_platforms(repository, images, names, is_new=not released)
    _check_evidence(images, options.accepts)

    images = [image if may_be_released(image.evidence) else _accept(image, signer) for image in images]
    whole = released or (_put_index(repository, forms, signer) if len(images) > 1 else forms[0])
    left = [undone for image in images for undone in image.sign(signer)] if signer else []
    if signer and whole.is_index:
        left += signer.sign_image(repository, whole, statements_about(whole, images))
    tags = [names.release(revision)]
    if not released:
        _write_once(repository, whole, tags[0])

    origin = Origin.of([record for image in images for record in image.trusted.values()])
    is_rollback = options.is_rollback and options.may_go_back and released is not None
    is_earlier_revision = revision < max(revisions, default=0)
    newer = ""
    for alias in (names.series, names.latest):
        if repository.points_at(alias, whole):
            tags.append(alias)
            continue
        if not (is_rollback or newer):  # Where the version's own alias stays, `latest` stays too.
            current = origin_at(repository, alias)
            newer = _newer_than(origin, current, options, is_earlier_revision=is_earlier_revision)
            if current is None and alias == names.latest and not names.is_newest_version(existing):
                newer = "a newer vLLM"
        if newer:
            rollback = f"promote {repository.name}:{tags[0]}"
            left.append(f"{alias} was not moved, because there is {newer}. To move it, run `{rollback}`.")
        elif reason := repository.move(alias, whole):
            left.append(f"{alias} still names another image, so use {tags[0]}. {reason}")
        else:
            tags.append(alias)
    records = tuple(image.evidence.at(repository.name, whole.digest, tags, left) for image in images)
    return Release(
        "already released" if released else "released", f"{repository.name}@{whole.digest}", records
    )


def _newer_than(
    own: Origin, current: Origin | None, options: ReleaseOptions, *, is_earlier_revision: bool
) -> str:
    """In words, what keeps an alias on its `current` release. Empty if the alias may move."""
    if current and own.vllm_version < current.vllm_version:
        return f"a newer vLLM, {current.vllm_version}"
    if current and own.is_older_than(current):
        if current.source and current.has_later_commit_than(own):
            return f"a release of the later commit {current.source.commit[:12]}"
        return "a release that was built later"
    is_revert = options.may_go_back and current and own.has_later_commit_than(current)
    return "a later revision" if is_earlier_revision and not is_revert else ""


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


def _manifest_or_indexes(images: Sequence[Published]) -> list[OciManifest]:
    """The forms that the release may have, the best first. Engines pull either kind of image from either list."""
    if len(images) == 1:
        return [images[0].manifest]
    entries = [
        image.manifest.descriptor
        | {"platform": dict(zip(("os", "architecture"), image.platform.split("/"), strict=True))}
        for image in images
    ]
    all_docker = all(image.manifest.media_type == DOCKER_MANIFEST for image in images)
    kinds = [DOCKER_INDEX] if all_docker else [OCI_INDEX, DOCKER_INDEX]
    return [OciManifest.of(kind, manifests=entries) for kind in kinds]


def _put_index(repository: Repository, forms: Sequence[OciManifest], signer: Signer | None) -> OciManifest:
    index, *others = forms
    try:
        repository.put(index)
    except RefusedError as error:
        if not (others and error.is_by_rule):
            raise
        return _put_index(repository, others, signer)
    return served(repository, index.digest, signer)


def _choose_revision(
    repository: Repository,
    names: Tags,
    forms: Sequence[OciManifest],
    revisions: Sequence[int],
    wanted: int | None,
) -> tuple[int, OciManifest | None]:
    """Return the revision, and its manifest unless it is new."""
    if wanted and wanted not in revisions:
        return wanted, None
    for revision in [wanted] if wanted else reversed(revisions):
        for form in forms:
            if repository.points_at(names.release(revision), form):
                return revision, form
    if wanted:
        raise _taken_error(repository, names.release(wanted))
    return max(revisions, default=0) + 1, None


def _write_once(repository: Repository, manifest: OciManifest, tag: str) -> None:
    """Look again just before writing: signing took time, and registries have no compare-and-swap."""
    is_taken = repository.has(tag) or repository.move(tag, manifest)
    if is_taken and not repository.points_at(tag, manifest):
        raise _taken_error(repository, tag)


def _taken_error(repository: Repository, tag: str) -> PublishError:
    return PublishError(
        f"{repository.name}:{tag} is released with other content, and a release never moves.",
        "Run this without --revision, which takes the next free one.",
    )


def _check_platforms(repository: Repository, images: Sequence[Published], names: Tags, is_new: bool) -> None:
    wanted = {platform for image in images for platform in image.evidence.release_platforms}
    reason = f"publish.platforms of {names.device} lists"
    with suppress(WithheldError):  # Then it serves no platform, as when a scan has found fault with it.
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


def _accept(image: Published, signer: Signer | None) -> Published:
    return image.with_record(image.evidence.but(accepted=True), signer)


def publish(
    engine: Engine, proved: Proved, repository: Repository, options: ReleaseOptions, *, candidate_only: bool
) -> Release:
    """Push the image as a candidate with its documents, and release it if it is ready."""
    evidence, progress, signer = proved.evidence, engine.site.progress, options.signer
    names = Tags(evidence.device, evidence.vllm_version)
    wanted = names.candidate(evidence.platform, evidence.inputs or evidence.id)
    with progress.step(f"Push {repository.name}:{wanted}", "push"), ThreadPoolExecutor(1) as beside:
        listing = beside.submit(lambda: proved.sbom)
        manifest, tag = _candidate(engine, proved, repository, wanted, signer)
        sbom = listing.result()
    with progress.step("Attach the evidence, SBOM and provenance", "attach"):
        vex = openvex(sbom, f"{repository.name}@{manifest.digest}", evidence.scan)
        documents = {SBOM: sbom, PROVENANCE: proved.provenance(manifest.digest), VEX: vex}
        made = [
            served(
                repository, attach(repository, manifest, kind, content, proved.image.created), signer
            ).digest
            for kind, content in documents.items()
            if content
        ]
        made.append(served(repository, attach_evidence(repository, manifest, evidence), signer).digest)
        trust = Trust.of(None, signer, manifest.digest, *made)
        published = read_published(repository, manifest, trust).cleared(options.waiver, signer)
    record = published.evidence.at(repository.name, manifest.digest, [tag])
    result = Release("candidate", published.name, (record,), "--candidate was given.")
    left = [] if tag == wanted else [f"{wanted} cannot be written again, so this candidate is {tag}."]
    with progress.step("Sign and tag" if signer else "Tag", "tag"):
        try:
            result = result if candidate_only else release(repository, [published], options)
        except NotReadyError as error:
            result = replace(result, held_back=str(error))
        left += published.sign(signer) if result.held_back and signer else result.left
    own = result.images[0].but(
        image=evidence.image, inputs=evidence.inputs, layers=proved.layers, run=proved.run, left=left
    )
    return replace(result, images=(own,))


def _candidate(
    engine: Engine, proved: Proved, repository: Repository, tag: str, signer: Signer | None
) -> tuple[OciManifest, str]:
    """Return the image in the registry, and its tag. That is TAG.2, TAG.3 and so on if TAG cannot be written again."""
    listed = repository.tags(may_be_hidden=True)
    spares = [it for it in listed if it.startswith(f"{tag}.")]
    for earlier in (tag, *spares):
        with suppress(WithheldError):
            found = repository.find(earlier)
            if found and found.is_image(proved.image.id) and _may_be_signed(repository, found, signer):
                return found, earlier
    login, was_there = repository.transport.login, repository.has(tag)
    try:
        digest = push_image(engine, proved.image, repository.name, tag, login)
    except PublishError:
        # The engine gives no status. If the tag was not the trouble, this push fails in the same words.
        if not was_there:
            raise
        tag = next(it for number in range(2, len(spares) + 3) if (it := f"{tag}.{number}") not in spares)
        digest = push_image(engine, proved.image, repository.name, tag, login)
    manifest = served(repository, digest, signer)
    if not manifest.is_image(proved.image.id):
        raise PublishError(
            f"{repository.name}@{digest} arrived, but it is not the tested image {proved.image.id}.",
            "Something renamed images on this engine during the push. Nothing was released; run this again.",
        )
    return manifest, tag


def _may_be_signed(repository: Repository, earlier: OciManifest, signer: Signer | None) -> bool:
    """Anyone who can push could have written an earlier manifest, unless this key has signed it."""
    return not signer or bool(signer.verifier and not signer.verifier.objection(repository, earlier.digest))
