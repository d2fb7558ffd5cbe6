"""The image that `serve` and `shell` run: the one that is named, the last build, or one that is built first."""

import shlex
from contextlib import suppress

from vllm_kiln.commands.options import BuildOptions, RunOptions
from vllm_kiln.commands.workspace import Workspace
from vllm_kiln.devices.device import Device
from vllm_kiln.devices.variants import as_rehearsal
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.transfers import pull_image
from vllm_kiln.errors import KilnError, UnavailableError
from vllm_kiln.proving.history import History
from vllm_kiln.publishing.staleness import is_current


def chosen_device(workspace: Workspace, name: str, options: RunOptions) -> Device:
    catalog = workspace.catalog
    device = catalog.one(name)
    return as_rehearsal(device, catalog) if options.rehearse else device


def image_to_run(workspace: Workspace, engine: Engine, device: Device, options: RunOptions) -> Image:
    if options.build:
        return _built(workspace, engine, device, options)
    if options.image:
        return engine.local(options.image) or pull_image(engine, options.image, engine.platform)
    image = engine.local(f"{device.repository}:latest")
    if image is None:
        raise _not_built_error(workspace, device, options)
    with suppress(KilnError):  # A fault in today's files does not keep the last image from running.
        build = History(workspace.cache).build_of(image.id, device)
        if build and not is_current(device, build, workspace.site):
            workspace.progress.note(
                f"note: {device.name} has changed since this build. Add --build to build it first."
            )
    return image


def _built(workspace: Workspace, engine: Engine, device: Device, options: RunOptions) -> Image:
    """As `build --no-smoke` does. Edits to a tree's Python files go on top of the last such image."""
    from vllm_kiln.building.tree_edits import TreeEdits
    from vllm_kiln.commands.build import build_one
    from vllm_kiln.commands.plan import plan_one

    values = options.model_dump(include={"rehearse", "base_image", "vllm_source"})
    build_options = BuildOptions(**values, platform=engine.platform, no_smoke=True)
    plan = plan_one(workspace, device.name, build_options)
    edited = TreeEdits(engine, plan).image()
    if edited:
        return edited
    image = engine.find(build_one(workspace, plan, build_options).image)
    assert image is not None
    TreeEdits(engine, plan).remember(image)
    return image


def _not_built_error(workspace: Workspace, device: Device, options: RunOptions) -> UnavailableError:
    words = []
    for folder in workspace.images:
        words += ["--images", str(folder)]
    words += ["--device", device.name]
    if options.rehearse:
        words.append("--rehearse")
    remedy = f"Build it with `{workspace.site.command} {shlex.join(words)}`, or name another with --image."
    return UnavailableError(f"{device.repository}:latest is not on this engine.", remedy)
