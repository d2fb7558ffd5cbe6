"""Find the two sides of a `diff`. Each is a device, an image on the engine, or a published image."""

from contextlib import suppress

from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.commands import differences
from vllm_kiln.commands.credentials import open_repository
from vllm_kiln.commands.differences import Contents, Difference
from vllm_kiln.commands.options import DiffOptions, PlanOptions
from vllm_kiln.commands.plan import plan_one
from vllm_kiln.commands.workspace import Workspace
from vllm_kiln.engine.connecting import connect
from vllm_kiln.errors import PublishError, UnavailableError, UsageError, suggestion
from vllm_kiln.publishing.published import fetch_published, image_for, read_published
from vllm_kiln.registry.references import names_a_registry, parse_image
from vllm_kiln.site.site import Site


def diff(workspace: Workspace, a: str, b: str, options: DiffOptions) -> Difference:
    one = _read_side(workspace, a, options)
    other = _read_side(workspace, b, options)
    result = differences.difference((a, b), one, other)
    if result.base or result.packages:
        return result
    if one.image and other.image and one.image.id != other.image.id:
        return differences.with_files(result, connect(workspace.site), one.image, other.image)
    return result


def _read_side(workspace: Workspace, name: str, options: DiffOptions) -> Contents:
    site = workspace.site
    if workspace.find_device(name):
        plan = plan_one(workspace, name, PlanOptions(platform=options.platform))
        return differences.of_device(plan, site)
    if names_a_registry(name):
        return _read_published(name, options, site)
    engine = connect(site)
    image = engine.local(name)
    if image is None:
        raise UsageError(
            f"{name} is no device, and no image on this engine.{suggestion(name, workspace.catalog.names())}",
            "Give a device's name, a local image, or a published one as HOST/PATH:TAG.",
        )
    return differences.of_local_image(engine, image)


def _read_published(name: str, options: DiffOptions, site: Site) -> Contents:
    """From the engine's copy if there is one, or else from its attachments. Only as a last resort is it pulled."""
    with suppress(UnavailableError):
        engine = connect(site)
        local = engine.find(name)
        if local:
            return differences.of_local_image(engine, local)
    reference = parse_image(name)
    platform = str(parse_platform(options.platform))
    repository = open_repository(reference, options, site)
    manifest = image_for(repository, reference, platform)
    with suppress(PublishError):  # With nothing attached, only the image itself can tell.
        return differences.of_published_image(read_published(repository, manifest))
    engine = connect(site)
    _, image = fetch_published(engine, repository, reference, platform)
    return differences.of_local_image(engine, image)
