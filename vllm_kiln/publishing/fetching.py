"""Get onto this engine the very image that a registry holds under a name."""

from __future__ import annotations

from dataclasses import replace

import docker

from vllm_kiln.engine.client import Image, engine_platform, find_image
from vllm_kiln.engine.pulling import pull_image
from vllm_kiln.errors import UnavailableError
from vllm_kiln.progress import Progress
from vllm_kiln.registry.references import Reference
from vllm_kiln.registry.repository import OciManifest, Repository
from vllm_kiln.site.settings import Site


def fetch_published(
    client: docker.DockerClient,
    repository: Repository,
    reference: Reference,
    site: Site,
    progress: Progress,
    platform: str = "",
) -> tuple[OciManifest, Image]:
    """The registry says what a tag means. The engine's copy of that tag may be stale."""
    platform, whole = (
        platform or engine_platform(client),
        repository.manifest(reference.digest or reference.tag),
    )
    offered = {str(repository.image_config(manifest)): manifest for manifest in repository.images_of(whole)}
    if platform not in offered:
        raise UnavailableError(
            f"{repository.name}@{whole.digest} is for {', '.join(offered)}, not for {platform}.",
            "Run this on a machine of that platform.",
        )
    manifest = offered[platform]
    name = f"{repository.name}@{manifest.digest}"
    image = find_image(client, manifest.config_digest) or find_image(client, name)
    image = image or pull_image(client, name, platform, site, progress, repository.transport.login.for_engine)
    return manifest, replace(image, reference=name)
