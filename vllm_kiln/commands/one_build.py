"""The steps of one build, in order: lock, check, make the layers, test the image, and judge the result."""

import json
import os
from dataclasses import replace

from vllm_kiln._util.masking import redact
from vllm_kiln.building.builder import Built, build_image
from vllm_kiln.building.downloads import standalone_context
from vllm_kiln.building.manifest import Manifest
from vllm_kiln.building.preparing import prepare, resolve_for_build
from vllm_kiln.ci.this_job import this_run, this_source
from vllm_kiln.commands.judging import judge_run
from vllm_kiln.commands.options import BuildOptions
from vllm_kiln.commands.plan import is_locked
from vllm_kiln.downloads.models import fetch_model, fetch_small_files
from vllm_kiln.engine.builders import Builder
from vllm_kiln.engine.client import Engine
from vllm_kiln.engine.machine import visible_machine
from vllm_kiln.errors import KilnError, SmokeError, UnavailableError
from vllm_kiln.evidence.records import Evidence
from vllm_kiln.locking.lock_file import Lock
from vllm_kiln.locking.pins import MissingBaseError
from vllm_kiln.patching.ahead import check_before_build
from vllm_kiln.planning.context import write_context
from vllm_kiln.planning.input_hash import current_input_hash
from vllm_kiln.planning.plan import Plan
from vllm_kiln.planning.team_files import MODEL_FOLDER
from vllm_kiln.proving.history import History, LastBuild, latest_tag
from vllm_kiln.proving.placement import place
from vllm_kiln.proving.prove import prove
from vllm_kiln.proving.team_programs import team_programs
from vllm_kiln.site.site import Site


def build_and_test(
    engine: Engine, plan: Plan, builder: Builder | None, options: BuildOptions, lock: Lock | None = None
) -> tuple[LastBuild, KilnError | None]:
    """A failed test is returned with its record.

    A `lock` replaces the device's own, and its patches count as checked.
    """
    site = engine.site
    source = this_source(plan.device.file.parent, site)
    try:
        if options.hotfix_of:
            built, input_hash = _make_hotfix(engine, plan, builder, options)
        else:
            built, input_hash = _make_image(engine, plan, builder, options, lock)
    except MissingBaseError as error:
        raise _how_to_supply_the_base(error, plan, site) from None

    smoke_test = None if options.no_smoke else options
    proof = prove(
        engine,
        built.image,
        smoke_test,
        reuse=not options.no_cache,
        find_device=lambda name: plan.device,
    )

    programs = {
        "engine": str(replace(engine.traits, is_remote=False)),
        "builder": builder.name if builder else "vllm-kiln",
    }
    evidence = proof.evidence.but(
        # A hotfix is not what these inputs would build, so it must not take their candidate's tag.
        inputs="" if options.hotfix_of else input_hash,
        layers=built.layers,
        run=this_run(site.environment, programs),
        source=source,
    )
    proof = judge_run(
        engine, replace(proof, evidence=evidence), require=options.require, waiver=options.waive
    )
    return _record_of(proof.evidence, input_hash, plan, options), proof.error


def make_last_build(engine: Engine, plan: Plan, build: LastBuild) -> None:
    """A build that ended with no error becomes what `latest` names, and what `publish` takes."""
    engine.tag(build.evidence.id, latest_tag(engine, plan.device, plan.platform))
    History(engine.site.cache).remember_build(plan.device, build, plan.platform)


def _make_image(
    engine: Engine, plan: Plan, builder: Builder | None, options: BuildOptions, lock: Lock | None
) -> tuple[Built, str]:
    """Return the image, and the hash of its inputs."""
    locked = is_locked(options.locked, plan.device, engine.site)
    resolved = resolve_for_build(
        engine, plan, locked=locked, builder=options.engine, no_cache=options.no_cache, lock=lock
    )
    if not lock:
        check_before_build(plan.locker(engine.site), resolved.input_hash, fetches=True)
    check_smoke_test(engine, plan, options)
    prepared = prepare(engine, resolved, locked=locked, no_cache=options.no_cache)
    built = build_image(engine, prepared.plan, prepared.root, builder=builder, no_cache=options.no_cache)
    return built, prepared.input_hash


def _make_hotfix(
    engine: Engine, plan: Plan, builder: Builder | None, options: BuildOptions
) -> tuple[Built, str]:
    from vllm_kiln.commands.hotfix import plan_on_release

    hotfix, root = plan_on_release(engine, plan, options)
    check_smoke_test(engine, plan, options)
    built = build_image(engine, hotfix, root, builder=builder, no_cache=options.no_cache)
    return built, current_input_hash(plan.inputs, engine.site)


def check_smoke_test(engine: Engine, plan: Plan, options: BuildOptions) -> None:
    """A mistyped model, flag or card should not cost a build."""
    if options.no_smoke:
        return
    document = plan.inputs.document
    manifest = Manifest.model_validate_json(json.dumps(document))  # Its dates are text, as in any JSON.
    options.team_checks()  # A bad file is refused here.
    team_programs(manifest, options.run, lambda name: plan.device, engine.site)
    model = options.model
    machine = visible_machine(engine, manifest.spec.hardware)
    if machine:
        placement = place(manifest, options, machine)
        model = model or placement.own_model(manifest)
        if options.require == "device" and placement.level != "device":
            raise SmokeError(
                f"`device` is required, and this host cannot give that evidence. {placement.limited_by}".strip(),
                "Build on a host with the accelerator, or drop --require device.",
            )
    model_in_image = document["spec"]["serve"]["model"]
    if not model_in_image or options.model not in ("", model_in_image, MODEL_FOLDER):
        fetch_model(model or manifest.spec.smoke.model, engine.site)
    for name in filter(None, plan.device.spec.smoke.models):
        fetch_small_files(name, engine.site, beside_cwd=False)


def _how_to_supply_the_base(error: MissingBaseError, plan: Plan, site: Site) -> UnavailableError:
    device = plan.device
    folder = site.cache.folder("rendered", device.name)
    write_context(standalone_context(plan, plan.locker(site).state(), site), folder)
    command = f"{site.command} --device {device.name}"
    how_to_obtain = "" if device.overridden else device.spec.base.obtain
    lines = [
        how_to_obtain or error.remedy,
        f"Its Dockerfile is rendered: {folder / 'Dockerfile'}",
        f"Supply the base, as an image or a saved .tar or .tar.gz: {command} --base-image REF",
    ]
    if device.spec.rehearsal.stand_in:
        lines.append(f"Or try the recipe on a stand-in, with no accelerator: {command} --rehearse")
    problem = f"{device.name} needs its base image. {error.problem}"
    return UnavailableError(problem, "\n".join(filter(None, lines)))


def _record_of(evidence: Evidence, input_hash: str, plan: Plan, options: BuildOptions) -> LastBuild:
    """It names what replaced the device file's base and vLLM, in a form that works from any folder."""
    device = plan.device
    source = os.path.expanduser(options.vllm_source)
    is_changed_by_plan = device.overridden and not options.vllm_source and not options.base_image
    if is_changed_by_plan and device.spec.vllm.tree:
        source = device.spec.vllm.tree.path
    return LastBuild(
        evidence=evidence,
        inputs=input_hash,
        base_image=plan.base_image if device.base_given else "",
        vllm_source=os.path.abspath(source) if os.path.exists(source) else redact(source),
        source_pin=device.source_pin if is_changed_by_plan else "",
    )
