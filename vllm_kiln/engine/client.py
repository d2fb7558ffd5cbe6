"""Connect to the engine, and say what to do when that fails."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timezone

import docker
import requests
from docker.errors import DockerException, ImageNotFound

from vllm_kiln.errors import BuildError, KilnError, UnavailableError

ENGINE_ERRORS = (DockerException, requests.RequestException)
_SLOWEST_CALL_SECONDS = 1800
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
        return docker.from_env(timeout=_SLOWEST_CALL_SECONDS)
    except (*ENGINE_ERRORS, OSError) as error:
        raise explain_engine_error(error, connecting=True) from None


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
