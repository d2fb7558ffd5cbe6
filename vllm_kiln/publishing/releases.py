"""Raise candidates to a release. Tags are written last, so a run that dies leaves none without its evidence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from vllm_kiln.errors import PublishError
from vllm_kiln.evidence import Level
from vllm_kiln.evidence_rules import may_be_released
from vllm_kiln.publishing.published import Published
from vllm_kiln.publishing.signing import Signer
from vllm_kiln.publishing.tags import Tags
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
    digest: str
    tags: tuple[str, ...]
    is_new: bool
    images: tuple[Published, ...]


class NotReadyError(PublishError):
    """The candidates are sound, but are not yet a release."""


def release(repository: Repository, images: Sequence[Published], options: ReleaseOptions) -> Release:
    images = sorted((image.cleared(options.waiver) for image in images), key=lambda image: image.platform)
    names, whole, existing = _names(images), _joined(images), repository.tags()
    revisions = names.revisions(existing)
    revision, is_new = _revision(repository, names, whole, revisions, options.revision)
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
        if not _holds(repository, alias, whole):
            repository.put(whole, alias)
    return Release(whole.digest, (names.release(revision), *aliases), is_new, tuple(images))


def _names(images: Sequence[Published]) -> Tags:
    targets = sorted({(image.evidence.device, image.evidence.vllm_version) for image in images})
    platforms = [image.platform for image in images]
    if len(targets) != 1 or len(set(platforms)) != len(platforms):
        listed = (f"{i.evidence.device} with vLLM {i.evidence.vllm_version} for {i.platform}" for i in images)
        raise PublishError(
            f"These are not one release: {'; '.join(listed)}.",
            "Give one image for each platform, all of the same device and vLLM.",
        )
    return Tags(*targets[0])


def _joined(images: Sequence[Published]) -> OciManifest:
    if len(images) == 1:
        return images[0].manifest
    entries = [
        image.manifest.descriptor
        | {"platform": dict(zip(("os", "architecture"), image.platform.split("/"), strict=True))}
        for image in images
    ]
    all_docker = all(image.manifest.media_type == DOCKER_MANIFEST for image in images)
    return OciManifest.of(DOCKER_INDEX if all_docker else OCI_INDEX, manifests=entries)


def _holds(repository: Repository, tag: str, manifest: OciManifest) -> bool:
    found = repository.find(tag)
    return found is not None and found.digest == manifest.digest


def _revision(
    repository: Repository, names: Tags, whole: OciManifest, revisions: Sequence[int], wanted: int | None
) -> tuple[int, bool]:
    """Return the revision, and whether it is new."""
    if wanted and wanted not in revisions:
        return wanted, True
    for revision in [wanted] if wanted else reversed(revisions):
        if _holds(repository, names.release(revision), whole):
            return revision, False
    if wanted:
        raise _taken(repository, names.release(wanted))
    return max(revisions, default=0) + 1, True


def _write_once(repository: Repository, manifest: OciManifest, tag: str) -> None:
    """Look again just before writing: signing took time, and registries have no compare-and-swap."""
    found = repository.find(tag)
    if found is None:
        repository.put(manifest, tag)
    elif found.digest != manifest.digest:
        raise _taken(repository, tag)


def _taken(repository: Repository, tag: str) -> PublishError:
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
    return image.amended(image.evidence.model_copy(update={"accepted": True}))
