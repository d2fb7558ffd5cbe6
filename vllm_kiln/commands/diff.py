"""Find the two sides of a `diff`. Each is a device, an image on the engine, or a published image."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vllm_kiln._util.platforms import parse_platform
from vllm_kiln.commands import diff_contents, differences
from vllm_kiln.commands.credentials import open_repository
from vllm_kiln.commands.diff_contents import Contents
from vllm_kiln.commands.differences import Difference
from vllm_kiln.commands.layer_files import QUICK_BYTES, ImageLayer, differing_files, lacking_in, layers_saved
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
    if one.layers is None or other.layers is None:
        return result
    site = workspace.site
    with site.progress.step("Compare the layers that differ", "diff"), site.cache.scratch() as folder:
        if result.has_a_cause:
            found = differing_files(one.layers, other.layers, QUICK_BYTES)
        else:  # Only the files can tell why two builds of the same inputs differ, however long that takes.
            layers_of_one = _readable_layers(one, other, folder / "a", site)
            layers_of_other = _readable_layers(other, one, folder / "b", site)
            found = differing_files(layers_of_one, layers_of_other, math.inf)
    return differences.with_layer_files(result, found)


def _readable_layers(side: Contents, other: Contents, folder: Path, site: Site) -> Sequence[ImageLayer]:
    layers = side.layers or ()
    if side.image is None or all(layer.entries for layer in lacking_in(other.layers or (), layers)):
        return layers
    folder.mkdir()
    return layers_saved(connect(site), side.image, layers, folder)


def _read_side(workspace: Workspace, name: str, options: DiffOptions) -> Contents:
    site = workspace.site
    if workspace.find_device(name):
        plan = plan_one(workspace, name, PlanOptions(platform=options.platform))
        return diff_contents.of_device(plan, site)
    if names_a_registry(name):
        return _read_published(name, options, site)
    engine = connect(site)
    image = engine.local(name)
    if image is None:
        raise UsageError(
            f"{name} is no device, and no image on this engine.{suggestion(name, workspace.catalog.names())}",
            "Give a device's name, a local image, or a published one as HOST/PATH:TAG.",
        )
    return diff_contents.of_local_image(engine, image)


def _read_published(name: str, options: DiffOptions, site: Site) -> Contents:
    """From the engine's copy if there is one, or else from its attachments. Only as a last resort is it pulled."""
    with suppress(UnavailableError):
        engine = connect(site)
        local = engine.find(name)
        if local:
            note = f"{name} is the engine's copy. The registry was not asked."
            return replace(diff_contents.of_local_image(engine, local), notes=[note])
    reference = parse_image(name)
    platform = str(parse_platform(options.platform))
    repository = open_repository(reference, options, site)
    manifest = image_for(repository, reference, platform)
    with suppress(PublishError):  # With nothing attached, only the image itself can tell.
        return diff_contents.of_published_image(read_published(repository, manifest))
    engine = connect(site)
    _, image = fetch_published(engine, repository, reference, platform)
    return diff_contents.of_local_image(engine, image)
