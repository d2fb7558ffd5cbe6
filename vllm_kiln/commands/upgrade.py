"""Move a device to another vLLM: check its patches, lock, build and test, and only then edit its files."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from vllm_kiln._util.masking import redact_arguments
from vllm_kiln.commands.build import for_the_engine
from vllm_kiln.commands.compare import prepare_match
from vllm_kiln.commands.comparison_gate import ComparisonGate, gate_error
from vllm_kiln.commands.one_build import build_and_test, make_last_build
from vllm_kiln.commands.options import BuildOptions, UpgradeOptions
from vllm_kiln.commands.outputs import save_report
from vllm_kiln.commands.patches import chosen_versions
from vllm_kiln.commands.plan import plan_one
from vllm_kiln.commands.workspace import Workspace
from vllm_kiln.engine.builders import asked_builder
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.connecting import connect
from vllm_kiln.errors import KilnError
from vllm_kiln.evidence.comparisons import Comparison, Side, not_compared
from vllm_kiln.evidence.records import Evidence
from vllm_kiln.locking.lock_file import lock_text
from vllm_kiln.planning.plan import Plan, plan_image
from vllm_kiln.proving.history import latest_tag
from vllm_kiln.upgrading.dropping import after_dropping, refuse_if_still_needed, with_offer, without_patches
from vllm_kiln.upgrading.editing import check_writable, content_of, written
from vllm_kiln.upgrading.moving import Move, check_upgradable, followers, names_a_commit
from vllm_kiln.upgrading.report import Size, Upgrade, moved_packages


def upgrade(workspace: Workspace, name: str, options: UpgradeOptions) -> Upgrade:
    result = try_upgrade(workspace, name, options)
    if result.error and not options.dry_run:
        raise result.error
    return result


def try_upgrade(workspace: Workspace, name: str, options: UpgradeOptions) -> Upgrade:
    redact_arguments(list(options.vllm_arguments))
    wanted = options.vllm
    if not names_a_commit(wanted):
        wanted = chosen_versions([f"vllm=={wanted}"])["vllm"]
    build_options = _build_options(options)
    check_upgradable(workspace.catalog.one(name), writes=not options.dry_run)
    build_options = for_the_engine(workspace, build_options)
    move = Move(plan_one(workspace, name, build_options), wanted, workspace.site)
    result = Upgrade(device=move.device.name, from_=move.old, to=move.new)
    if not move.is_needed:
        return result.but(status="current")
    try:
        with workspace.explaining_errors():
            for findings in _run_steps(workspace, move, build_options, options):
                result = result.but(**findings)
    except KilnError as error:
        return result.failed(with_offer(error, result.patches))
    return result


def _build_options(options: UpgradeOptions) -> BuildOptions:
    """A smoke test that this host has to skip must not pass for a proof of the new release."""
    usual_level = "static" if options.no_smoke else "cpu"
    values = options.model_dump(exclude={"vllm", "dry_run", "drop_upstream_patches"})
    return BuildOptions.of(values | {"require": options.require or usual_level, "locked": True})


def _run_steps(
    workspace: Workspace, move: Move, options: BuildOptions, asked: UpgradeOptions
) -> Iterator[dict[str, Any]]:
    """Yield what each step adds to the report."""
    dry_run = asked.dry_run
    device = move.device
    platform = move.locker.platform
    lock_paths = move.lock_paths
    earlier = {path: content_of(path) for path in (*lock_paths.values(), device.file)}
    edited = move.edited(earlier[device.file] or b"")
    if not dry_run:
        for path in earlier:
            check_writable(path)
    gate = ComparisonGate(workspace, options)
    gate.check(None)
    workspace.progress.timings.clear()
    patches, dropped = after_dropping(move.patches(), is_asked=asked.drop_upstream_patches)
    size_before = move.size_before()
    yield {
        "patches": patches.patches,
        "dropped_patches": dropped,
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
    patches, dropped = after_dropping(move.patches(locks[platform]), is_asked=asked.drop_upstream_patches)
    yield {"dropped_patches": dropped}
    yield {"patches": patches.patches, "packages": moved_packages(move.locker.state().lock, locks[platform])}
    if patches.error:
        raise patches.error
    refuse_if_still_needed(device, dropped, workspace.catalog)
    device, edited = without_patches(device, edited, dropped)
    if engine is None:
        return

    gate.find_typed_image(engine)
    plan = _as_edited(plan_image(device, platform), edited)
    build, error = build_and_test(engine, plan, builder, options, locks[platform])
    yield {"evidence": build.evidence, "size": Size(before=size_before, after=build.evidence.size)}
    save_report(options.report, [build.evidence])
    if error:
        raise _with_way_to_accept(error, build.evidence)

    if options.against:
        evidence = gate.add_comparisons(engine, build.evidence, only_typed=True)
        yield {"evidence": evidence, "comparison": evidence.comparisons[-1]}
        save_report(options.report, [evidence])
        if error := gate_error(evidence):
            raise error
    elif build.evidence.reaches("cpu"):
        yield {"comparison": _compare_with_todays(workspace, engine, move, build.evidence, gate, options)}

    files = {path: lock_text(locks[target]).encode() for target, path in lock_paths.items()}
    files[device.file] = edited
    with written(files, earlier), _restoring_on_failure(engine, latest_tag(engine, device, platform)):
        make_last_build(engine, plan, build)
    yield {"status": "upgraded"}


def _as_edited(plan: Plan, content: bytes) -> Plan:
    """The image's label must name the device file as it will be written, or the next build gives another image."""
    hashes = dict(plan.inputs.device_file_hashes)
    own_file = next(iter(hashes))
    hashes[own_file] = hashlib.sha256(content).hexdigest()
    return replace(plan, inputs=replace(plan.inputs, device_file_hashes=hashes))


def _compare_with_todays(
    workspace: Workspace,
    engine: Engine,
    move: Move,
    evidence: Evidence,
    gate: ComparisonGate,
    options: BuildOptions,
) -> Comparison:
    """The result is for the reviewer of the upgrade. It stops a release only through the device's own gate."""
    new = engine.find(evidence.id)
    assert new is not None
    try:
        with workspace.explaining_errors():
            old = _image_before(workspace, engine, move, options)
            terms = gate.terms(move.device.spec.compare)
            comparison = prepare_match(
                workspace, engine, old, replace(new, reference=evidence.image), terms
            ).run()
    except KilnError as error:  # The old release may no longer build, which can be the reason to upgrade.
        old_side = Side(image=f"{evidence.device} on vLLM {move.old}", id="", vllm_version=move.old)
        new_side = Side(image=evidence.image, id=evidence.id, vllm_version=move.new)
        comparison = not_compared(old_side, new_side, "", error.problem)
    return gate.accepting(comparison, evidence)


def _image_before(workspace: Workspace, engine: Engine, move: Move, options: BuildOptions) -> Image:
    """The device as its files have it today. Its layers are usually there already."""
    platform = move.locker.platform
    plan = plan_image(move.device_before, platform)
    audit_only = BuildOptions(platform=options.platform, engine=options.engine, locked=True, no_smoke=True)
    build, _ = build_and_test(engine, plan, asked_builder(engine, options.engine), audit_only)
    image = engine.find(build.evidence.id)
    assert image is not None
    return replace(image, reference=build.evidence.image)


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
