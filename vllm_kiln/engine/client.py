"""Connect to the engine, and say what to do when that fails."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial
from typing import Any, Literal

import docker
import requests
from docker.errors import DockerException, ImageNotFound, NotFound

from vllm_kiln.errors import BuildError, KilnError, UnavailableError
from vllm_kiln.registry.references import refuse_password_in
from vllm_kiln.site.site import Site

ENGINE_ERRORS = (DockerException, requests.RequestException)
DISK_REMEDY = (
    "Free disk space. `docker image prune --all --filter label=io.vllm-kiln.layer` removes unused kiln images, "
    "`docker builder prune` BuildKit's cache, and KILN_CACHE_DIR moves the downloads."
)
_SLOWEST_CALL_SECONDS = 1800
_UNKNOWN_TIME = datetime.fromtimestamp(0, timezone.utc)


@dataclass(frozen=True)
class Image:
    """An image on the engine."""

    reference: str
    id: str
    size: int
    platform: str
    labels: dict[str, str]
    repo_digests: tuple[str, ...]
    created: datetime = _UNKNOWN_TIME


@dataclass(frozen=True)
class Engine:
    api: Any
    site: Site

    @property
    def platform(self) -> str:
        version = self.api.version()
        return f"{version['Os']}/{version['Arch']}"

    def find(self, reference: str) -> Image | None:
        refuse_password_in(reference)
        try:
            found = self.api.inspect_image(reference)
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

    def local(self, reference: str) -> Image | None:
        """Also under the name that the site's mirror gives it."""
        return self.find(reference) or self.find(self.site.settings.pull_reference(reference))

    def tag(self, image_id: str, name: str) -> str:
        self.api.tag(image_id, *name.rsplit(":", 1))
        return name

    @contextmanager
    def temporary(
        self, kind: Literal["container", "tag"], name: str, *, is_kept: Callable[[], bool] = lambda: False
    ) -> Iterator[None]:
        """Remove that container or tag after the block, or in the next run if this one is killed."""
        with self.site.cache.swept_if_killed(self._here(kind), name):
            try:
                yield
            finally:
                if not is_kept():
                    with suppress(*ENGINE_ERRORS):
                        self._remove(kind, name)

    def sweep(self) -> None:
        """A killed run's server would keep its card."""
        for kind in ("container", "tag"):
            self.site.cache.sweep(self._here(kind), partial(self._remove, kind))

    def _here(self, kind: str) -> str:
        """One cache may serve several engines, and every socket has the same address in the SDK."""
        return f"{kind} on {self.api.base_url} {self.site.environment.get('DOCKER_HOST', '')}"

    def _remove(self, kind: str, name: str) -> None:
        with suppress(NotFound):
            if kind == "container":
                self.api.remove_container(name, force=True, v=True)
            else:
                self.api.remove_image(name, noprune=True)


def connect(site: Site) -> Engine:
    try:
        client = docker.from_env(timeout=_SLOWEST_CALL_SECONDS, environment=dict(site.environment))
    except (*ENGINE_ERRORS, OSError) as error:
        raise explain_engine_error(error, connecting=True) from None
    engine = Engine(client.api, site)
    engine.sweep()
    return engine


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
