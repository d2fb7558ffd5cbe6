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
from vllm_kiln.evidence.acceptances import comparison_error
from vllm_kiln.evidence.records import Evidence, Level
from vllm_kiln.evidence.rules import may_be_released
from vllm_kiln.oci.manifests import DOCKER_INDEX, DOCKER_MANIFEST, OCI_INDEX, OciManifest
from vllm_kiln.publishing.comparisons import missing_comparison
from vllm_kiln.publishing.documents import PROVENANCE, SBOM, VEX
from vllm_kiln.publishing.gate import Proved
from vllm_kiln.publishing.listing import release_tag_of
from vllm_kiln.publishing.marks import claim_for_release
from vllm_kiln.publishing.ordering import Origin, origin_at
from vllm_kiln.publishing.published import Published, attach_evidence, read_published, statements_about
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
    """What `verify` found of the signature and of the provenance."""
    revision: int | None = None
    """None for a candidate and for an archive."""
    patches: tuple[str, ...] = ()
    """The files that its provenance names."""
    moves: tuple[str, ...] = ()
    """A sentence for each alias that has come to an earlier release, as in a rollback."""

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
    images = [image.cleared(options.waiver, signer) for image in images]
    images = sorted(images, key=lambda image: image.platform)
    names = _tags_of(images)
    forms = _manifest_or_indexes(images)
    existing_tags = repository.tags()
    revision, released = _choose_revision(
        repository, names, forms, names.revisions(existing_tags), options.revision
    )
    _check_platforms(repository, images, names, is_new=not released)
    _check_evidence(images, options.accepts)
    if not (released and options.is_rollback):
        _check_comparisons(repository, images, is_new=not released)

    if not released:
        for image in images:
            claim_for_release(image)
    images = [_record_acceptance(image, signer) for image in images]
    if released:
        whole = released
    elif len(images) > 1:
        whole = _put_index(repository, forms, signer)
    else:
        whole = forms[0]
    left = _sign_release(repository, whole, images, signer) if signer else []
    if not released:
        _write_once(repository, whole, names.release(revision))

    records: list[Evidence] = []
    for image in images:
        records += image.trusted.values()
    tagged = _TaggedRelease(whole, names, revision, Origin.of(records), is_new=not released)
    before = {} if tagged.is_new else _releases_at_aliases(repository, tagged)
    aliases, not_moved = _move_aliases(repository, tagged, existing_tags, options)
    tags = [names.release(revision), *aliases]
    left += not_moved
    return Release(
        status="already released" if released else "released",
        location=f"{repository.name}@{whole.digest}",
        images=tuple(image.evidence.at(repository.name, whole.digest, tags, left) for image in images),
        revision=revision,
        patches=tuple(images[0].patches),
        moves=tuple(
            f"{alias} moved from {before[alias]} to r{revision}" for alias in aliases if alias in before
        ),
    )


def _sign_release(
    repository: Repository, whole: OciManifest, images: Sequence[Published], signer: Signer
) -> list[str]:
    """Return what was left undone."""
    left = []
    for image in images:
        left += image.sign(signer)
    if whole.is_index:
        left += signer.sign_image(repository, whole, statements_about(whole, images))
    return left


@dataclass(frozen=True)
class _TaggedRelease:
    """A release that has the tag of its revision."""

    manifest: OciManifest
    names: Tags
    revision: int
    origin: Origin
    is_new: bool


def _releases_at_aliases(repository: Repository, tagged: _TaggedRelease) -> dict[str, str]:
    """For each alias that names another image: that image's revision, as short as is clear."""
    names = tagged.names
    found = {}
    for alias in (names.series, names.latest):
        with suppress(WithheldError):
            digest = repository.digest_at(alias)
            if digest and digest != tagged.manifest.digest:
                tag = release_tag_of(repository, digest, names.device)
                found[alias] = tag.name.removeprefix(f"{names.series}-") if tag else digest
    return found


def _move_aliases(
    repository: Repository, tagged: _TaggedRelease, existing_tags: Sequence[str], options: ReleaseOptions
) -> tuple[list[str], list[str]]:
    """Return the aliases that now name the release, and a sentence about each one that does not."""
    names = tagged.names
    tag = names.release(tagged.revision)
    is_rollback = options.is_rollback and options.may_go_back and not tagged.is_new
    is_earlier_revision = tagged.revision < max(names.revisions(existing_tags), default=0)
    aliases = []
    not_moved = []
    newer = ""
    for alias in (names.series, names.latest):
        if repository.points_at(alias, tagged.manifest):
            aliases.append(alias)
            continue
        if not (is_rollback or newer):  # Where the version's own alias stays, `latest` stays too.
            current = origin_at(repository, alias)
            newer = _newer_than(tagged.origin, current, options, is_earlier_revision=is_earlier_revision)
            if current is None and alias == names.latest and not names.is_newest_version(existing_tags):
                newer = "a newer vLLM"
        if newer:
            rollback = f"promote {repository.name}:{tag}"
            not_moved.append(
                f"{alias} was not moved, because there is {newer}. To move it, run `{rollback}`."
            )
        elif refusal := repository.move(alias, tagged.manifest):
            not_moved.append(f"{alias} still names another image, so use {tag}. {refusal}")
        else:
            aliases.append(alias)
    return aliases, not_moved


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
    if options.may_go_back and current and own.has_later_commit_than(current):
        return ""  # A revert gave the image of an earlier revision again.
    return "a later revision" if is_earlier_revision else ""


def _tags_of(images: Sequence[Published]) -> Tags:
    targets = sorted({(image.evidence.device, image.evidence.labelled_vllm) for image in images})
    platforms = [image.platform for image in images]
    if len(targets) != 1 or len(set(platforms)) != len(platforms):
        listed = [
            f"{image.evidence.device} with vLLM {image.evidence.labelled_vllm} for {image.platform}"
            for image in images
        ]
        raise PublishError(
            f"These are not one release: {'; '.join(listed)}.",
            "Give one image for each platform, all of the same device and vLLM.",
        )
    return Tags(*targets[0])


def _manifest_or_indexes(images: Sequence[Published]) -> list[OciManifest]:
    """The forms that the release may have, the best first. Engines pull either kind of image from either list."""
    if len(images) == 1:
        return [images[0].manifest]
    entries = []
    for image in images:
        system, architecture = image.platform.split("/")
        entries.append(image.manifest.descriptor | {"platform": {"os": system, "architecture": architecture}})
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
    to_compare = [wanted] if wanted else list(reversed(revisions))
    for revision in to_compare:
        for form in forms:
            if repository.points_at(names.release(revision), form):
                return revision, form
    if wanted:
        raise _taken_error(repository, names.release(wanted))
    return max(revisions, default=0) + 1, None


def _write_once(repository: Repository, manifest: OciManifest, tag: str) -> None:
    """Look again just before writing: signing took time, and registries have no compare-and-swap."""
    if not repository.has(tag):
        refusal = repository.move(tag, manifest)
        if not refusal:
            return
    if not repository.points_at(tag, manifest):
        raise _taken_error(repository, tag)


def _taken_error(repository: Repository, tag: str) -> PublishError:
    return PublishError(
        f"{repository.name}:{tag} is released with other content, and a release never moves.",
        "Run this without --revision, which takes the next free one.",
    )


def _check_platforms(repository: Repository, images: Sequence[Published], names: Tags, is_new: bool) -> None:
    wanted: set[str] = set()
    for image in images:
        wanted.update(image.evidence.release_platforms)
    reason = f"publish.platforms of {names.device} lists"
    if not wanted and is_new:
        wanted = _platforms_at(repository, names.latest)
        reason = f"{names.latest} now serves"
    lacking = sorted(wanted - {image.platform for image in images})
    if lacking:
        raise NotReadyError(
            f"There is no image for {', '.join(lacking)}, which {reason}.",
            "Give `promote` the candidate of every platform at once, or list fewer in publish.platforms.",
        )


def _platforms_at(repository: Repository, tag: str) -> set[str]:
    """A withheld tag serves no platform, as when a scan has found fault with it."""
    with suppress(WithheldError):
        whole = repository.find(tag)
        if whole:
            return {str(repository.image_config(image)) for image in repository.images_of(whole)}
    return set()


def _check_evidence(images: Sequence[Published], accepts: Level | None) -> None:
    for image in images:
        evidence = image.evidence
        if not (may_be_released(evidence) or (accepts and evidence.reaches(accepts))):
            where = "On a machine with the accelerator" if evidence.top_evidence == "device" else "First"
            raise NotReadyError(
                f"{evidence.device} has `{evidence.evidence}` evidence, and a release needs `{evidence.top_evidence}`.",
                f"{where}, run `smoke --image {image.name} --require {evidence.top_evidence} --attach`; then "
                f"`promote` it. Or accept the lower level, on record: --accept-evidence {evidence.evidence}",
            )


def _check_comparisons(repository: Repository, images: Sequence[Published], *, is_new: bool) -> None:
    for image in images:
        missing = missing_comparison(repository, image.manifest, image.evidence) if is_new else None
        for comparison in filter(None, [*image.evidence.comparisons, missing]):
            if error := comparison_error(comparison, is_gate=True):
                raise NotReadyError(error.problem, error.remedy)


def _record_acceptance(image: Published, signer: Signer | None) -> Published:
    """If the image has less evidence than a release needs, attach a record that the user accepted that."""
    if may_be_released(image.evidence):
        return image
    return image.with_record(image.evidence.but(accepted=True), signer)


def publish(
    engine: Engine, proved: Proved, repository: Repository, options: ReleaseOptions, *, candidate_only: bool
) -> Release:
    """Push the image as a candidate with its documents, and release it if it is ready."""
    evidence = proved.evidence
    progress = engine.site.progress
    signer = options.signer
    names = Tags(evidence.device, evidence.labelled_vllm)
    wanted = names.candidate(evidence.platform, evidence.inputs or evidence.id)
    with progress.step(f"Push {repository.name}:{wanted}", "push"), ThreadPoolExecutor(1) as pool:
        future_sbom = pool.submit(lambda: proved.sbom)
        manifest, tag = _push_candidate(engine, proved, repository, wanted, signer)
        sbom = future_sbom.result()
    with progress.step("Attach the evidence, SBOM and provenance", "attach"):
        document_digests = _attach_documents(repository, manifest, proved, sbom, signer)
        trust = Trust.of(None, signer, manifest.digest, *document_digests)
        published = read_published(repository, manifest, trust).cleared(options.waiver, signer)
    record = published.evidence.at(repository.name, manifest.digest, [tag])
    result = Release("candidate", published.name, (record,), "--candidate was given.")
    left = []
    if tag != wanted:
        left.append(f"{wanted} cannot be written again, so this candidate is {tag}.")
    with progress.step("Sign and tag" if signer else "Tag", "tag"):
        try:
            if not candidate_only:
                result = release(repository, [published], options)
        except NotReadyError as error:
            result = replace(result, held_back=str(error))
        if result.held_back and signer:
            left += published.sign(signer)
        else:
            left += result.left
    own = result.images[0].but(
        image=evidence.image, inputs=evidence.inputs, layers=proved.layers, run=proved.run, left=left
    )
    return replace(result, images=(own,))


def _attach_documents(
    repository: Repository, manifest: OciManifest, proved: Proved, sbom: bytes, signer: Signer | None
) -> list[str]:
    """Return their digests, once the registry serves them."""
    vex = openvex(sbom, f"{repository.name}@{manifest.digest}", proved.evidence.scan)
    documents = {SBOM: sbom, PROVENANCE: proved.provenance(manifest.digest), VEX: vex}
    digests = []
    for kind, content in documents.items():
        if content:
            digest = attach(repository, manifest, kind, content, proved.image.created)
            digests.append(served(repository, digest, signer).digest)
    digest = attach_evidence(repository, manifest, proved.evidence)
    digests.append(served(repository, digest, signer).digest)
    return digests


def _push_candidate(
    engine: Engine, proved: Proved, repository: Repository, tag: str, signer: Signer | None
) -> tuple[OciManifest, str]:
    """Return the image in the registry, and its tag. That is TAG.2, TAG.3 and so on if TAG cannot be written again."""
    listed = repository.tags(may_be_hidden=True)
    spares = [name for name in listed if name.startswith(f"{tag}.")]
    for earlier in (tag, *spares):
        with suppress(WithheldError):
            found = repository.find(earlier)
            if found and found.is_image(proved.image.id) and _may_be_signed(repository, found, signer):
                return found, earlier
    login = repository.transport.login
    was_there = repository.has(tag)
    try:
        digest = push_image(engine, proved.image, repository.name, tag, login)
    except PublishError:
        # The engine gives no status. If the tag was not the trouble, this push fails in the same words.
        if not was_there:
            raise
        tag = _next_spare_tag(tag, spares)
        digest = push_image(engine, proved.image, repository.name, tag, login)
    manifest = served(repository, digest, signer)
    if not manifest.is_image(proved.image.id):
        raise PublishError(
            f"{repository.name}@{digest} arrived, but it is not the tested image {proved.image.id}.",
            "Something renamed images on this engine during the push. Nothing was released; run this again.",
        )
    return manifest, tag


def _next_spare_tag(tag: str, taken: Sequence[str]) -> str:
    number = 2
    while f"{tag}.{number}" in taken:
        number += 1
    return f"{tag}.{number}"


def _may_be_signed(repository: Repository, earlier: OciManifest, signer: Signer | None) -> bool:
    """Anyone who can push could have written an earlier manifest, unless this key has signed it."""
    if signer is None:
        return True
    if signer.verifier is None:
        return False
    return not signer.verifier.objection(repository, earlier.digest)
