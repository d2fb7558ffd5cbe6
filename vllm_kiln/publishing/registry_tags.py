"""Find the image that a name means today. The engine's copy of a registry's tag may be an old one."""

from dataclasses import replace

from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.transfers import pull_image, registry_digests
from vllm_kiln.errors import PublishError, UnavailableError, UsageError
from vllm_kiln.proving.history import held_image
from vllm_kiln.publishing.published import fetch_published, image_for
from vllm_kiln.registry.access import Login
from vllm_kiln.registry.references import Reference, names_a_registry, parse_reference
from vllm_kiln.registry.repository import Repository


def image_to_test(engine: Engine, name: str, login: Login | None) -> Image:
    site = engine.site
    local = engine.local(name) or held_image(engine, name)
    if local is None:
        return pull_image(engine, name, engine.platform, login)
    if not _is_registry_tag(engine, name, local):
        return local
    if not site.settings.may_pull:
        site.progress.note(
            f"KILN_PULL=never, so the registry was not asked what {name} is now. "
            f"This tests the engine's copy, {_short_id(local)}."
        )
        return local

    source = site.settings.pull_reference(name)
    reference = _parsed(source)
    if source != name:
        login = None  # A mirror has another login.
    try:
        repository = Repository(reference, site, login)
        return _current_image(engine, repository, reference, local)
    except PublishError as error:
        raise UnavailableError(
            f"The registry did not say what {name} is now, and the engine's copy may be old. {error.problem}",
            f"{error.remedy}\nTo test the engine's copy, give --image {_short_id(local)}.".strip(),
        ) from None


def _current_image(engine: Engine, repository: Repository, reference: Reference, local: Image) -> Image:
    name = f"{repository.name}:{reference.tag}"
    whole = repository.find(reference.tag)
    if whole is None:
        engine.site.progress.note(
            f"The registry has no {name}. This tests the engine's copy, {_short_id(local)}."
        )
        return local
    pinned = replace(reference, digest=whole.digest)
    if whole.is_image(local.id) or image_for(repository, pinned, local.platform).is_image(local.id):
        return local
    if not _was_in_registry(engine, local):
        # It may be the next release, built under the tag that it will be pushed to.
        raise UsageError(
            f"{name} names one image in the registry, and another on this engine that did not come from there.",
            f"For the registry's, give --image {repository.name}@{whole.digest}\n"
            f"For the engine's, give --image {_short_id(local)}",
        )
    engine.site.progress.note(f"{name} is now {whole.digest}. The engine's copy is old, and is not tested.")
    _, image = fetch_published(engine, repository, pinned, local.platform)
    return image


def _is_registry_tag(engine: Engine, name: str, local: Image) -> bool:
    """A name with no host is Docker Hub's only if the image was pulled from there. Podman's own host is `localhost`."""
    is_id = local.id.removeprefix("sha256:").startswith(name.removeprefix("sha256:"))
    if is_id or "@" in name or name.startswith(("localhost/", "vllm-kiln/")):
        return False
    return names_a_registry(name) or _was_in_registry(engine, local)


def _was_in_registry(engine: Engine, local: Image) -> bool:
    homes = {_parsed(digest).repository for digest in registry_digests(engine, local)}
    return bool(homes) and _parsed(local.reference).repository in homes


def _parsed(name: str) -> Reference:
    """With Docker's defaults for the parts that are left out."""
    reference = parse_reference(name if "/" in name else f"library/{name}")
    return replace(reference, tag=reference.tag or "latest")


def _short_id(image: Image) -> str:
    return image.id.removeprefix("sha256:")[:12]
