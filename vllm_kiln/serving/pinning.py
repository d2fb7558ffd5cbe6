"""Name an image by its digest. A node keeps what it once pulled for a tag, so a rollback would never reach it."""

from dataclasses import dataclass

from vllm_kiln.errors import PublishError, UnavailableError
from vllm_kiln.registry.access import Login, is_loopback
from vllm_kiln.registry.references import parse_reference
from vllm_kiln.registry.repository import Repository
from vllm_kiln.site.site import Site


@dataclass(frozen=True)
class PinnedImage:
    reference: str
    may_move: bool = False
    """It is still a registry's tag, so each start must ask what the tag names."""
    caution: str = ""


def pinned(name: str, site: Site, login: Login | None) -> PinnedImage:
    if "@" in name:
        return PinnedImage(name)
    if "/" not in name or name.startswith(("vllm-kiln/", "localhost/")):
        caution = (
            f"{name} is in no registry, so every node needs its own copy. Give --image a published image."
        )
        return PinnedImage(name, caution=caution)
    reference = parse_reference(name)
    if not (site.settings.may_pull or is_loopback(reference.registry)):
        caution = f"KILN_PULL=never, so the registry was not asked for the digest of {name}. Each pod pulls that tag."
        return PinnedImage(name, may_move=True, caution=caution)
    try:
        digest = Repository(reference, site, login).manifest(reference.tag or "latest").digest
    except PublishError as error:
        raise UnavailableError(
            f"The manifest must name {name} by its digest, and the registry did not give that. {error.problem}",
            f"Log in to it, or give --image {reference.repository}@DIGEST.",
        ) from None
    return PinnedImage(f"{reference.repository}@{digest}")
