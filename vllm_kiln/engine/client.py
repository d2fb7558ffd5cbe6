"""The engine's images, and what to do when it fails."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import cached_property, partial
from typing import Any, Literal

import requests
from docker.errors import DockerException, NotFound

from vllm_kiln.engine.traits import Traits, command_name
from vllm_kiln.errors import BuildError, KilnError, UnavailableError
from vllm_kiln.registry.references import refuse_password_in
from vllm_kiln.site.site import Site

ENGINE_ERRORS = (DockerException, requests.RequestException)
DISK_REMEDY = (
    "Free disk space. `docker image prune --all --filter label=io.vllm-kiln.layer` removes unused kiln images, "
    "`clean` frees the tool's cache, and KILN_CACHE_DIR moves it."
)
PARTIAL_IMAGE_REMEDY = (
    "That is a fault of Docker's containerd store (moby issue 49784). Upgrade Docker. Or remove this image "
    "and those that share its layers, run `docker builder prune`, and pull it again."
)
OUR_LABEL = "io.vllm-kiln.layer"
"""Every image that the tool makes has it."""
_UNKNOWN_TIME = datetime.fromtimestamp(0, timezone.utc)


@dataclass(frozen=True)
class Image:
    """An image on the engine."""

    reference: str
    id: str
    size: int
    """Unpacked. Except in Docker's own store, disk blocks or tar headers make it a few percent more."""
    platform: str
    labels: dict[str, str]
    repo_digests: tuple[str, ...]
    created: datetime = _UNKNOWN_TIME
    tags: tuple[str, ...] = ()
    layers: tuple[str, ...] = ()
    config: Mapping[str, Any] = field(default_factory=dict)
    """The `Config` of `docker inspect`."""


@dataclass(frozen=True)
class Engine:
    api: Any
    site: Site
    address: str = "unix://"

    @property
    def platform(self) -> str:
        version = self.api.version()
        return f"{version['Os']}/{version['Arch']}"

    @cached_property
    def traits(self) -> Traits:
        return Traits.of(self.api, self.address)

    @property
    def command(self) -> str:
        return command_name(self.site.environment)

    def find(self, reference: str, platform: str = "") -> Image | None:
        """In the containerd store a name may have several platforms, and `platform` chooses among them."""
        refuse_password_in(reference)
        try:
            found = self.api.inspect_image(reference)
        except NotFound:
            return None
        if not found["Os"] and self.traits.has_containerd_store:
            raise UnavailableError(
                f"The engine has only a part of {reference}: it pulled no layer that it had in another compression.",
                PARTIAL_IMAGE_REMEDY,
            )
        size = found["Size"]
        if self.traits.has_containerd_store:
            found, size = self._for_platform(reference, platform, found)
        created = found.get("Created") or "1970-01-01T00:00:00"
        config = found.get("Config") or {}
        return Image(
            reference=reference,
            id=found["Id"],
            size=size,
            platform=f"{found['Os']}/{found['Architecture']}",
            labels=config.get("Labels") or {},
            repo_digests=tuple(found.get("RepoDigests") or ()),
            created=datetime.fromisoformat(f"{created[:19]}+00:00"),
            # Podman puts a host before every name.
            tags=tuple(re.sub(r"^(localhost|docker\.io)/", "", tag) for tag in found.get("RepoTags") or ()),
            layers=tuple((found.get("RootFS") or {}).get("Layers") or ()),
            config=config,
        )

    def _for_platform(self, reference: str, platform: str, found: Any) -> tuple[Any, int]:
        """The containerd store's description of that platform's image, if it has one, and the unpacked size."""
        query = {}
        if platform:
            os_name, _, architecture = platform.partition("/")
            query = {"platform": json.dumps({"os": os_name, "architecture": architecture})}
            try:
                found = self._get(reference, "json", query) | {"Id": found["Id"]}
            except NotFound:
                query = {}
        history = self._get(reference, "history", query) or ()
        return found, sum(layer["Size"] for layer in history)

    def has(self, image_id: str) -> bool:
        try:
            return bool(self.api.inspect_image(image_id)["Os"])
        except NotFound:
            return False

    def _get(self, reference: str, route: str, query: Mapping[str, str]) -> Any:
        """The SDK passes no platform to these routes."""
        response = self.api._get(self.api._url("/images/{0}/{1}", reference, route), params=query)
        return self.api._result(response, json=True)

    def local(self, reference: str, platform: str = "") -> Image | None:
        """Also under the name that the site's mirror gives it."""
        names = dict.fromkeys([reference, self.site.settings.pull_reference(reference)])
        return next(filter(None, (self.find(name, platform) for name in names)), None)

    def any_own_image(self) -> Image | None:
        """One that the tool built, and that can run here."""
        found = map(self.find, self.api.images(quiet=True, filters={"label": OUR_LABEL}))
        return next((image for image in found if image and image.platform == self.platform), None)

    def untag(self, name: str) -> None:
        self.api.remove_image(name, noprune=True)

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
        """Remove what killed runs left. Such a run's server would keep its accelerator."""
        for kind in ("container", "tag"):
            self.site.cache.sweep(self._here(kind), partial(self._remove, kind))

    def _here(self, kind: str) -> str:
        """One cache may serve several engines."""
        return f"{kind} on {self.address}"

    def _remove(self, kind: str, name: str) -> None:
        with suppress(NotFound):
            if kind == "container":
                self.api.remove_container(name, force=True, v=True)
            else:
                self.untag(name)


def explain_engine_error(error: Exception, *, connecting: bool = False) -> KilnError:
    text = str(error)
    if "no space left" in text.lower():
        return UnavailableError(f"The engine's disk is full: {text}", DISK_REMEDY)
    if "PermissionError" in text:
        return UnavailableError(
            "You have no permission to use the Docker engine's socket.",
            "Join the docker group (`sudo usermod -aG docker $USER`), then log in again.",
        )
    if isinstance(error, requests.exceptions.SSLError):
        return UnavailableError(
            f"There is no trusted connection to the engine: {text}",
            "Set DOCKER_CERT_PATH to the folder with its ca.pem and your cert.pem and key.pem.",
        )
    if connecting or isinstance(error, requests.ConnectionError):
        return UnavailableError(
            f"No Docker engine answers: {text}",
            "Start Docker (`sudo systemctl start docker`) or Podman's socket (`systemctl --user start podman.socket`), "
            "or point DOCKER_HOST at a running engine.",
        )
    return BuildError(f"The engine refused a request: {text}")
