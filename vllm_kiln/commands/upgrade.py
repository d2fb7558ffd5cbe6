"""Move a device to another vLLM: check its patches, lock, build and test, and only then edit its files."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm_kiln._util.masking import redact_arguments
from vllm_kiln.commands.build import for_the_engine
from vllm_kiln.commands.one_build import build_and_test, make_last_build
from vllm_kiln.commands.options import BuildOptions, UpgradeOptions
from vllm_kiln.commands.outputs import save_report
from vllm_kiln.commands.patches import chosen_versions
from vllm_kiln.commands.plan import plan_one
from vllm_kiln.commands.workspace import Workspace
from vllm_kiln.engine.builders import asked_builder
from vllm_kiln.engine.client import Engine
from vllm_kiln.engine.connecting import connect
from vllm_kiln.errors import KilnError
from vllm_kiln.evidence.records import Evidence
from vllm_kiln.locking.lock_file import lock_text
from vllm_kiln.planning.plan import plan_image
from vllm_kiln.proving.history import latest_tag
from vllm_kiln.upgrading.editing import check_writable, content_of, with_version, written
from vllm_kiln.upgrading.moving import Move, check_upgradable, followers
from vllm_kiln.upgrading.report import Size, Upgrade, moved_packages


def upgrade(workspace: Workspace, name: str, options: UpgradeOptions) -> Upgrade:
    result = try_upgrade(workspace, name, options)
    if result.error and not options.dry_run:
        raise result.error
    return result


def try_upgrade(workspace: Workspace, name: str, options: UpgradeOptions) -> Upgrade:
    redact_arguments(list(options.vllm_arguments))
    wanted = chosen_versions([f"vllm=={options.vllm}"])["vllm"]
    build_options = _build_options(options)
    check_upgradable(workspace.catalog.one(name), writes=not options.dry_run)
    build_options = for_the_engine(workspace, build_options)
    move = Move(plan_one(workspace, name, build_options), wanted, workspace.site)
    result = Upgrade(device=move.device.name, from_=move.old, to=move.new)
    if not move.is_needed:
        return result.but(status="current")
    try:
        with workspace.explaining_errors():
            for findings in _run_steps(workspace, move, build_options, dry_run=options.dry_run):
                result = result.but(**findings)
    except KilnError as error:
        return result.failed(error)
    return result


def _build_options(options: UpgradeOptions) -> BuildOptions:
    """A smoke test that this host has to skip must not pass for a proof of the new release."""
    usual_level = "static" if options.no_smoke else "cpu"
    values = options.model_dump(exclude={"vllm", "dry_run"})
    return BuildOptions.of(values | {"require": options.require or usual_level, "locked": True})


def _run_steps(
    workspace: Workspace, move: Move, options: BuildOptions, *, dry_run: bool
) -> Iterator[dict[str, Any]]:
    """Yield what each step adds to the report."""
    device = move.device
    platform = move.locker.platform
    lock_paths = move.lock_paths
    earlier = {path: content_of(path) for path in (*lock_paths.values(), device.file)}
    edited = with_version(earlier[device.file] or b"", move.new, str(device.file))
    if not dry_run:
        for path in earlier:
            check_writable(path)
    workspace.progress.timings.clear()
    patches = move.patches()
    size_before = move.size_before()
    yield {
        "patches": patches.patches,
        "removed_flags": move.removed_flags(options.vllm_arguments),
        "size": Size(before=size_before),
        "files": list(map(str, earlier)),
        "untested_platforms": [str(other) for other in lock_paths if other != platform],
        "followers": followers(device, workspace.catalog),
    }
    if patches.error and not dry_run:
        raise patches.error

    engine = None if dry_run else connect(workspace.site)
    builder = asked_builder(engine, options.engine) if engine else None
    locks = {target: move.lock(target) for target in lock_paths}
    patches = move.patches(locks[platform])
    yield {"patches": patches.patches, "packages": moved_packages(move.locker.state().lock, locks[platform])}
    if patches.error:
        raise patches.error
    if engine is None:
        return

    plan = plan_image(device, platform)
    build, error = build_and_test(engine, plan, builder, options, locks[platform])
    yield {"evidence": build.evidence, "size": Size(before=size_before, after=build.evidence.size)}
    save_report(options.report, [build.evidence])
    if error:
        raise _with_way_to_accept(error, build.evidence)

    files = {path: lock_text(locks[target]).encode() for target, path in lock_paths.items()}
    files[device.file] = edited
    with written(files, earlier), _restoring_on_failure(engine, latest_tag(engine, device, platform)):
        make_last_build(engine, plan, build)
    yield {"status": "upgraded"}


def _with_way_to_accept(error: KilnError, evidence: Evidence) -> KilnError:
    """An image that failed nothing, and only fell short of the required level, can still be accepted."""
    if evidence.evidence != "none" and not evidence.held:
        flag = "--require cpu" if evidence.reaches("cpu") else "--no-smoke"
        error.remedy += f"\nTo upgrade on `{evidence.evidence}` evidence, give {flag}."
    return error


@contextmanager
def _restoring_on_failure(engine: Engine, tag: str) -> Iterator[None]:
    earlier = engine.find(tag)
    try:
        yield
    except BaseException:
        if earlier:
            engine.tag(earlier.id, tag)
        elif engine.find(tag):
            engine.untag(tag)
        raise
