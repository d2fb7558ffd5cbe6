"""Push an image through the engine, and notice when that did not work."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import docker
from docker.errors import APIError

from vllm_kiln.engine.client import Image, find_image, temporary
from vllm_kiln.errors import PublishError
from vllm_kiln.progress import Progress
from vllm_kiln.registry.logins import Login
from vllm_kiln.registry.references import DIGEST
from vllm_kiln.registry.transport import RERUN, login_remedy

_PAUSES = (1, 3)
_NOT_ALLOWED = re.compile(
    r"unauthorized|denied|authentication required|no basic auth|forbidden", re.IGNORECASE
)
_NOT_TRUSTED = re.compile(r"x509:|HTTP response to HTTPS client")


class _PushFailedError(Exception):
    """What the engine said."""


@contextmanager
def named(client: docker.DockerClient, image: Image, repository: str, tag: str) -> Iterator[str]:
    """Give the image, by its id, a name for as long as that is needed."""
    name = f"{repository}:{tag}"
    earlier = find_image(client, name)
    # Removing an image's only name would remove the image.
    stays = (earlier and earlier.id == image.id) or not client.api.inspect_image(image.id).get("RepoTags")
    with nullcontext() if stays else temporary(client, "tag", name):
        client.api.tag(image.id, repository, tag)
        yield name


def push_image(
    client: docker.DockerClient, image: Image, repository: str, tag: str, login: Login, progress: Progress
) -> str:
    """Return the digest that the engine says it pushed."""
    registry, pauses = repository.partition("/")[0], iter(_PAUSES)
    with named(client, image, repository, tag) as name:
        while True:
            try:
                return _push(client, repository, tag, login, progress)
            except _PushFailedError as error:
                problem = f"The push of {name} failed: {error}"
            if _NOT_ALLOWED.search(problem.partition(" failed: ")[2]):
                raise PublishError(problem, login_remedy(registry))
            if _NOT_TRUSTED.search(problem):
                raise PublishError(
                    problem,
                    f"The engine must trust the registry too: put its CA in /etc/docker/certs.d/{registry}/ca.crt, "
                    "or list it under insecure-registries in /etc/docker/daemon.json.",
                )
            if (pause := next(pauses, None)) is None:
                raise PublishError(problem, RERUN)
            progress.note(f"{problem}\nTrying again in {pause} s.")
            time.sleep(pause)


def _push(client: docker.DockerClient, repository: str, tag: str, login: Login, progress: Progress) -> str:
    digest, sent = "", dict[str, int]()
    api: Any = client.api
    try:
        # A push that fails midway raises nothing: the fault is one of its events.
        for event in api.push(repository, tag, stream=True, decode=True, auth_config=login.for_engine):
            if "error" in event:
                raise _PushFailedError(event["error"])
            status, layer = event.get("status", ""), event.get("id", "")
            if found := re.search(f"digest: ({DIGEST.pattern})", status):
                digest = found[1]
            sent[layer] = (event.get("progressDetail") or {}).get("current") or sent.get(layer, 0)
            progress.activity(f"{sum(sent.values()) / 1e6:.0f} MB read; {layer} {status}")
    except APIError as error:
        raise _PushFailedError(error.explanation) from None
    if not digest:
        raise _PushFailedError("the engine ended without a digest")
    return digest
