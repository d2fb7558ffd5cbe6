"""Write all that `build --offline` needs to build and test one device into an archive."""

import os
from collections.abc import Sequence
from pathlib import Path

from vllm_kiln.building.bases import system_of
from vllm_kiln.building.labels import commit_of
from vllm_kiln.building.preparing import prepare, resolve_for_build
from vllm_kiln.commands.options import InputsOptions
from vllm_kiln.commands.outputs import archive_path
from vllm_kiln.commands.plan import is_locked, plan_one
from vllm_kiln.commands.workspace import AnyPath, Workspace
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.engine.client import Engine
from vllm_kiln.engine.connecting import connect
from vllm_kiln.errors import UnavailableError, UsageError
from vllm_kiln.locking.pins import MissingBaseError, loaded_tag
from vllm_kiln.offline.archive import Listing, write_archive
from vllm_kiln.offline.collecting import InputCollector
from vllm_kiln.offline.sources import source_members
from vllm_kiln.planning.context import write_folder
from vllm_kiln.planning.input_hash import current_input_hash
from vllm_kiln.planning.plan import Plan
from vllm_kiln.publishing.gate import check_licence

_LARGEST_COPY = 1 << 20


def export_inputs(workspace: Workspace, name: str, out: AnyPath, options: InputsOptions) -> Path:
    target = archive_path(out)
    engine = connect(workspace.site)
    options = options.model_copy(update={"platform": options.platform or engine.platform})
    plan = plan_one(workspace, name, options)
    check_licence(plan.device.name, plan.device.spec.publish.redistributable or options.allow_redistribution)
    with workspace.cache.scratch() as folder:
        try:
            listing, files = _gather(engine, plan, options, folder)
        except MissingBaseError as error:
            raise UnavailableError(error.problem, plan.device.spec.base.obtain or error.remedy) from None
        write_archive(listing, files, target, workspace.site)
    return target


def _gather(
    engine: Engine, plan: Plan, options: InputsOptions, folder: Path
) -> tuple[Listing, dict[str, Path]]:
    """Return the archive's listing, and its members by name."""
    site = engine.site
    device = plan.device
    locked = is_locked(options.locked, device, site)
    resolved = resolve_for_build(engine, plan, locked=locked)
    prepared = prepare(engine, resolved, locked=locked, may_renew=False)
    root = prepared.root
    lock = prepared.plan.lock
    assert lock is not None
    sources, device_folders = source_members(device, folder / "rewritten")
    _check_sources(device.name, sources, device_folders, folder)

    tags = []
    if not (lock.system and lock.system.os_packages):
        name = (
            site.settings.original_reference(root.reference) if resolved.base else device.spec.base.os_image
        )
        tags.append(engine.tag(root.id, _as_tag(name, root.id)))

    system_of(engine, plan.inputs, resolved.base).fetch_os(lock)
    collector = InputCollector(engine, prepared.plan, folder)
    collector.add_tool()
    collector.add_packages()
    collector.add_models(options.model)
    collector.add_images(tags)
    collector.add_fetching_steps(root)
    vllm_commit = collector.add_vllm_source()
    listing = Listing(
        device=device.name,
        platform=str(plan.platform),
        inputs=current_input_hash(plan.inputs, site),
        commit=commit_of(device, site),
        device_folders=device_folders,
        base_image=tags[0] if resolved.base else "",
        images=tags,
        vllm_commit=vllm_commit,
        test_model=_name_in_archive(options.model, list(collector.models)),
        models=collector.models,
    )
    return listing, collector.files | sources


def _name_in_archive(model: str, gathered: Sequence[str]) -> str:
    if os.path.isdir(os.path.expanduser(model)):
        return next(name for name in gathered if name.startswith("models/"))
    return model


def _check_sources(name: str, sources: dict[str, Path], device_folders: Sequence[str], folder: Path) -> None:
    """Read the device from those files alone, as the other site will."""
    for member, path in sources.items():
        (folder / member).parent.mkdir(parents=True, exist_ok=True)
        if path.stat().st_size > _LARGEST_COPY:
            (folder / member).symlink_to(path)
        else:
            write_folder({member: path}, folder)
    try:
        Catalog([folder / device_folder for device_folder in device_folders]).one(name)
    except UsageError as error:
        raise UsageError(
            f"{name} uses a file that cannot go into the archive:\n{error.problem.replace(f'{folder}/', '')}",
            "Move it into the device's folder, and name it by a relative path.",
        ) from None


def _as_tag(name: str, image_id: str) -> str:
    """`docker save` keeps no digest."""
    if "@" in name:
        return loaded_tag(image_id)
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"
