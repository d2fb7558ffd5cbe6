"""Whether an image's comparisons allow its release. This needs no engine, so `promote` can ask too."""

from vllm_kiln.evidence.comparisons import LATEST, Comparison, Side, not_compared
from vllm_kiln.evidence.records import Evidence
from vllm_kiln.oci.manifests import OciManifest
from vllm_kiln.publishing.tags import Tags
from vllm_kiln.registry.repository import Repository


def last_release(repository: Repository, evidence: Evidence) -> Side | None:
    """The image that the device's `latest` alias has for this platform."""
    whole = repository.find(Tags(evidence.device, evidence.labelled_vllm).latest)
    for manifest in repository.images_of(whole) if whole else ():
        config = repository.image_config(manifest)
        if str(config) == evidence.platform:
            return Side(
                image=f"{repository.name}@{manifest.digest}",
                id=manifest.config_digest,
                digest=manifest.digest,
                vllm_version=config.config.labels.get("org.opencontainers.image.version", "").partition("+")[
                    0
                ],
            )
    return None


def missing_comparison(
    repository: Repository, manifest: OciManifest, evidence: Evidence
) -> Comparison | None:
    """A record that stands for the comparison which the device asks for, if the image has not had it."""
    against = evidence.compares_with
    if not against:
        return None
    old = last_release(repository, evidence) if against == LATEST else Side(image=against, id="")
    if old is None or old.id == manifest.config_digest:
        return None
    for comparison in evidence.comparisons:
        is_with_old = comparison.against == against
        if against == LATEST:
            is_with_old = comparison.old is not None and comparison.old.id == old.id
        # A comparison on a CPU says little about an image that was then tested on its accelerator.
        is_on_its_hardware = comparison.accelerator or not evidence.accelerator or not comparison.model
        if is_with_old and is_on_its_hardware:
            return None
    name = f"{repository.name}@{manifest.digest}"
    new = Side(
        image=name, id=manifest.config_digest, digest=manifest.digest, vllm_version=evidence.vllm_version
    )
    reason = f"Its device sets compare.against. To compare it, run `smoke --image {name} --attach`."
    return not_compared(old, new, against, reason)
