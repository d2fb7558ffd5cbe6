"""Connect to the engine, and say what to do when that fails."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial
from typing import Literal

import docker
import requests
from docker.errors import DockerException, ImageNotFound, NotFound

from vllm_kiln.errors import BuildError, KilnError, UnavailableError
from vllm_kiln.leftovers import sweep, swept_if_killed
from vllm_kiln.registry.references import refuse_password_in

ENGINE_ERRORS = (DockerException, requests.RequestException)
_SLOWEST_CALL_SECONDS = 1800
_Kind = Literal["container", "tag"]
_UNKNOWN_TIME = datetime.fromtimestamp(0, timezone.utc)
DISK_REMEDY = (
    "Free disk space. `docker image prune --all --filter label=io.vllm-kiln.layer` removes unused kiln images, "
    "`docker builder prune` BuildKit's cache, and KILN_CACHE_DIR moves the downloads."
)


@dataclass(frozen=True)
class Image:
    reference: str
    id: str
    size: int
    platform: str
    labels: dict[str, str]
    repo_digests: tuple[str, ...]
    created: datetime = _UNKNOWN_TIME


def connect() -> docker.DockerClient:
    try:
        client = docker.from_env(timeout=_SLOWEST_CALL_SECONDS)
    except (*ENGINE_ERRORS, OSError) as error:
        raise explain_engine_error(error, connecting=True) from None
    # A killed run's server would keep its card.
    for kind in ("container", "tag"):
        sweep(_on_this_engine(client, kind), partial(_remove, client, kind))
    return client


@contextmanager
def temporary(
    client: docker.DockerClient, kind: _Kind, name: str, *, is_kept: Callable[[], bool] = lambda: False
) -> Iterator[None]:
    """Remove that container or tag after the block, or in the next run if this one is killed."""
    with swept_if_killed(_on_this_engine(client, kind), name):
        try:
            yield
        finally:
            if not is_kept():
                with suppress(*ENGINE_ERRORS):
                    _remove(client, kind, name)


def _on_this_engine(client: docker.DockerClient, kind: str) -> str:
    """One cache may serve several engines, and every socket has the same address in the SDK."""
    return f"{kind} on {client.api.base_url} {os.environ.get('DOCKER_HOST', '')}"


def _remove(client: docker.DockerClient, kind: str, name: str) -> None:
    with suppress(NotFound):
        if kind == "container":
            client.api.remove_container(name, force=True, v=True)
        else:
            client.api.remove_image(name, noprune=True)


def explain_engine_error(error: Exception, *, connecting: bool = False) -> KilnError:
    text = str(error)
    if "no space left" in text.lower():
        return UnavailableError(f"The engine's disk is full: {text}", DISK_REMEDY)
    if "PermissionError" in text:
        return UnavailableError(
            "You have no permission to use the Docker engine's socket.",
            "Join the docker group (`sudo usermod -aG docker $USER`), then log in again.",
        )
    if connecting or isinstance(error, requests.ConnectionError):
        return UnavailableError(
            f"No Docker engine answers: {text}",
            "Start Docker (`sudo systemctl start docker`), or point DOCKER_HOST at a running engine.",
        )
    return BuildError(f"The engine refused a request: {text}")


def find_image(client: docker.DockerClient, reference: str) -> Image | None:
    refuse_password_in(reference)
    try:
        found = client.api.inspect_image(reference)
    except ImageNotFound:
        return None
    return Image(
        reference=reference,
        id=found["Id"],
        size=found["Size"],
        platform=f"{found['Os']}/{found['Architecture']}",
        labels=(found.get("Config") or {}).get("Labels") or {},
        repo_digests=tuple(found.get("RepoDigests") or ()),
        created=datetime.fromisoformat(f"{(found.get('Created') or '1970-01-01T00:00:00')[:19]}+00:00"),
    )


def engine_platform(client: docker.DockerClient) -> str:
    version = client.version()
    return f"{version['Os']}/{version['Arch']}"
