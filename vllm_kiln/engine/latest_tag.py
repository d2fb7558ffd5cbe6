"""The local `latest` tag, which never names a held image. While its image is held, it is called `held`."""

from __future__ import annotations

import docker

from vllm_kiln.engine.client import Image, find_image

_OURS = "vllm-kiln/"


def follow_verdict(client: docker.DockerClient, image_id: str, *, is_held: bool) -> None:
    old, new = ("latest", "held") if is_held else ("held", "latest")
    for name in client.api.inspect_image(image_id).get("RepoTags") or ():
        repository, _, tag = name.rpartition(":")
        is_ours = repository.startswith(_OURS) and tag == old
        # A build since then has taken `latest`, and keeps it.
        if is_ours and (is_held or not find_image(client, f"{repository}:latest")):
            client.api.tag(image_id, repository, new)
            client.api.remove_image(name, noprune=True)


def held_image(client: docker.DockerClient, reference: str) -> Image | None:
    """The image that `reference` named before it failed, so that the same command can test it again."""
    repository = reference.removesuffix(":latest")
    is_latest = repository.startswith(_OURS) and ":" not in repository
    return find_image(client, f"{repository}:held") if is_latest else None
