"""Pull an image, and notice when that did not work."""

from __future__ import annotations

from collections.abc import Mapping

import docker
from docker.errors import APIError, DockerException

from vllm_kiln.engine.client import Image, find_image
from vllm_kiln.errors import UnavailableError
from vllm_kiln.progress import Progress
from vllm_kiln.site.settings import Site


def local_image(client: docker.DockerClient, reference: str, site: Site) -> Image | None:
    return find_image(client, reference) or find_image(client, site.pull_reference(reference))


def pull_image(
    client: docker.DockerClient,
    reference: str,
    platform: str,
    site: Site,
    progress: Progress,
    login: Mapping[str, str] | None = None,
) -> Image:
    source = site.pull_reference(reference)
    if not site.may_pull:
        raise UnavailableError(
            f"{source} is not on this engine, and KILN_PULL=never.", "Load or pull it yourself."
        )
    own_login = dict(login) if login and source == reference else None  # A mirror has another.
    with progress.step(f"Pull {source}", "base"):
        try:
            # A pull that fails midway raises nothing: the fault is one of its events.
            for event in client.api.pull(
                source, platform=platform, stream=True, decode=True, auth_config=own_login
            ):
                if "error" in event:
                    raise DockerException(event["error"])
                progress.activity(" ".join(str(event.get(part, "")) for part in ("id", "status", "progress")))
            if image := find_image(client, source):
                return image
            raise DockerException("the engine reported no image")
        except DockerException as error:
            raise UnavailableError(
                f"{source} cannot be pulled: {error.explanation if isinstance(error, APIError) else error}",
                "Check the name and `docker login`, or name a mirror under [registries] in kiln.toml.",
            ) from None
