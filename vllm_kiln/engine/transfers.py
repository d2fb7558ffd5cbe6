"""Pull and push images through the engine, and notice when that did not work."""

import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from docker.errors import APIError, DockerException

from vllm_kiln._util.progress import Progress
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.errors import KilnError, PublishError, UnavailableError
from vllm_kiln.registry.access import Login
from vllm_kiln.registry.references import DIGEST, parse_reference
from vllm_kiln.registry.repository import Repository
from vllm_kiln.registry.transport import RERUN, login_remedy
from vllm_kiln.site.site import Site

_PAUSES = (1, 3)
_NOT_ALLOWED = re.compile(r"unauthorized|denied|authentication required|no basic auth|forbidden", re.I)
_NOT_TRUSTED = re.compile(r"x509:|HTTP response to HTTPS client|not look like a TLS handshake")
_DOCKER_SETTINGS = ("/etc/docker", "daemon.json")
_PODMAN_SETTINGS = ("/etc/containers", "registries.conf")


def pull_image(engine: Engine, reference: str, platform: str, login: Login | None = None) -> Image:
    with engine.site.progress.step(f"Pull {_source_to_pull(engine, reference)}", "base"):
        return pull_within_a_step(engine, reference, platform, login)


def pull_within_a_step(engine: Engine, reference: str, platform: str, login: Login | None = None) -> Image:
    """For a step that has another way to get the image, so that a failed pull is not shown as its failure."""
    source = _source_to_pull(engine, reference)
    own_login = login.for_engine if login and source == reference else None  # A mirror has its own login.
    try:
        events = engine.api.pull(
            source, platform=platform, stream=True, decode=True, auth_config=own_login or None
        )
        _follow(events, engine.site.progress)
        if image := engine.find(source, platform):
            return image
        raise DockerException("the engine reported no image")
    except DockerException as error:
        raise UnavailableError(
            f"{source} cannot be pulled: {_reason(error)}",
            "Check the name and `docker login`, or name a mirror under [registries] in kiln.toml.",
        ) from None


def _source_to_pull(engine: Engine, reference: str) -> str:
    settings = engine.site.settings
    source = settings.pull_reference(reference)
    if not settings.may_pull:
        problem = f"{source} is not on this engine, and KILN_PULL=never."
        raise UnavailableError(problem, "Load or pull it yourself.")
    return source


@contextmanager
def named(engine: Engine, image: Image, name: str) -> Iterator[str]:
    """Give the image, by its id, a name for as long as that is needed."""
    earlier = engine.find(name)
    had_the_name = earlier is not None and earlier.id == image.id
    # Removing an image's only name would remove the image.
    stays = had_the_name or not (engine.find(image.id) or image).tags
    with nullcontext() if stays else engine.temporary("tag", name):
        yield engine.tag(image.id, name)


def push_image(engine: Engine, image: Image, repository: str, tag: str, login: Login) -> str:
    """Return the digest that the engine says it pushed."""
    pauses = list(_PAUSES)
    progress = engine.site.progress
    with named(engine, image, f"{repository}:{tag}") as name:
        while True:
            try:
                events = engine.api.push(
                    repository, tag, stream=True, decode=True, auth_config=login.for_engine
                )
                if digest := _follow(events, progress, image.size):
                    _refuse_moved_name(engine, name, image)
                    return digest
                reason = "the engine ended without a digest"
            except DockerException as error:
                reason = _reason(error)
            problem = f"The push of {name} failed: {reason}"
            if remedy := _remedy_for_lasting_fault(engine, reason, repository.partition("/")[0]):
                raise PublishError(problem, remedy)
            if not pauses:
                raise PublishError(problem, RERUN)
            pause = pauses.pop(0)
            progress.note(f"{problem}\nTrying again in {pause} s.")
            time.sleep(pause)


def _refuse_moved_name(engine: Engine, name: str, image: Image) -> None:
    """The name is what was pushed, and anybody on this engine may have moved it."""
    pushed = engine.find(name)
    if pushed and pushed.id != image.id:
        raise PublishError(f"{name} was given to another image during its push.", "Run this again.")


def _remedy_for_lasting_fault(engine: Engine, reason: str, registry: str) -> str:
    """Empty if another try may succeed."""
    if _NOT_ALLOWED.search(reason):
        return login_remedy(registry)
    if _NOT_TRUSTED.search(reason):
        folder, file = _PODMAN_SETTINGS if engine.traits.is_podman else _DOCKER_SETTINGS
        return (
            f"The engine must trust the registry too: put its CA in {folder}/certs.d/{registry}/ca.crt, "
            f"or list it as insecure in {folder}/{file}."
        )
    return ""


def _follow(events: Iterable[dict[str, Any]], progress: Progress, size: int = 0) -> str:
    """Return the digest that a push names. A transfer that fails midway raises nothing: the fault is an event."""
    digest = ""
    moved: dict[str, int] = {}
    totals: dict[str, int] = {}
    for event in events:
        if error := error_in(event):
            raise DockerException(error)
        status = event.get("status", "")
        detail = event.get("progressDetail") or {}
        if found := re.search(f"digest: ({DIGEST.pattern})", status):
            digest = found[1]
        if status in ("Downloading", "Pushing") and detail.get("current"):
            layer = event.get("id", "")
            moved[layer] = detail["current"]
            totals[layer] = max(detail.get("total", 0), detail["current"])
            done = sum(moved.values())
            progress.moved(done, done / max(size, sum(totals.values())))
    return digest


def error_in(event: Mapping[str, Any]) -> str:
    """Newer engines send only the detail."""
    return str(event.get("error") or (event.get("errorDetail") or {}).get("message") or "")


def _reason(error: DockerException) -> str:
    return str(error.explanation if isinstance(error, APIError) else error)


def registry_digests(engine: Engine, image: Image) -> list[str]:
    """The names under which the image can be pulled. Most stores make one up for an image that was only loaded."""
    if engine.traits.has_dockers_own_store:
        return list(image.repo_digests)
    return [name for name in image.repo_digests if _is_served(name, image, engine.site)]


def _is_served(name: str, image: Image, site: Site) -> bool:
    """Only the registry that the image is named after is asked."""
    with suppress(KilnError):
        reference = parse_reference(_with_namespace(name))
        own = parse_reference(_with_namespace(image.reference))
        if (
            site.settings.may_pull
            and reference.repository == own.repository
            and not own.path.startswith("vllm-kiln/")
        ):
            return Repository(reference, site).find(reference.digest) is not None
    return False


def _with_namespace(name: str) -> str:
    return name if "/" in name else f"library/{name}"
