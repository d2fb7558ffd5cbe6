"""Run the builds of one `build` command, record each, and publish it if that was asked for.

Read it from the top. `one_build.py` then has the steps of each build.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, TypeAlias

from vllm_kiln._util.masking import redact_arguments
from vllm_kiln.building.labels import source_date
from vllm_kiln.building.preparing import check_lock
from vllm_kiln.commands.comparison_gate import ComparisonGate, gate_error, is_tested_again_later
from vllm_kiln.commands.one_build import build_and_test, make_last_build
from vllm_kiln.commands.options import BuildOptions
from vllm_kiln.commands.outputs import page_on_failure, save_page, save_report
from vllm_kiln.commands.plan import is_locked, plan_each, plan_one
from vllm_kiln.commands.workspace import Workspace
from vllm_kiln.engine.builders import Builder, asked_builder, buildx_builder
from vllm_kiln.engine.client import Engine
from vllm_kiln.engine.connecting import connect
from vllm_kiln.errors import KilnError, UnavailableError, UsageError
from vllm_kiln.evidence.records import Evidence, not_built
from vllm_kiln.locking.device_locks import LockState
from vllm_kiln.patching.ahead import check_before_build
from vllm_kiln.planning.input_hash import current_input_hash
from vllm_kiln.planning.plan import Plan
from vllm_kiln.proving.history import History, LastBuild

if TYPE_CHECKING:
    from vllm_kiln.commands.publish import Destination
    from vllm_kiln.publishing.releases import Release

Result: TypeAlias = "Evidence | Release | KilnError"


def build_one(workspace: Workspace, device: str | Plan | None, options: BuildOptions) -> Evidence:
    *_, last = _with_page(workspace, _results_of_one(workspace, device, options), options)
    if isinstance(last, KilnError):
        raise last
    return last if isinstance(last, Evidence) else last.images[0]


def build_each(workspace: Workspace, selectors: Sequence[str], options: BuildOptions) -> Iterator[Result]:
    return _with_page(workspace, _results_of_each(workspace, selectors, options), options)


def _results_of_one(
    workspace: Workspace, device: str | Plan | None, options: BuildOptions
) -> Iterator[Result]:
    if options.offline:
        yield from _build_offline(workspace, [device] if device else [], options)
    elif device:
        if isinstance(device, str):
            options = for_the_engine(workspace, options)
        yield from _build_plans(workspace, [plan_one(workspace, device, options)], options)
    else:
        raise UsageError("Name a device to build.")


def _results_of_each(
    workspace: Workspace, selectors: Sequence[str], options: BuildOptions
) -> Iterator[Result]:
    if options.offline:
        yield from _build_offline(workspace, selectors, options)
    else:
        options = for_the_engine(workspace, options)
        yield from _build_plans(workspace, plan_each(workspace, selectors, options), options)


def _with_page(workspace: Workspace, results: Iterator[Result], options: BuildOptions) -> Iterator[Result]:
    """The page has the last that is known of each device, and is written once all have ended."""
    images: list[Evidence] = []
    errors = []
    releases = []
    with page_on_failure(options.html, workspace, options.report):
        for result in results:
            if isinstance(result, KilnError):
                errors.append(result)
                images += [result.evidence] if result.evidence else []
            elif isinstance(result, Evidence):
                images.append(result)
            else:
                releases.append(result)
                images += result.images
            yield result
    latest = {(image.device, image.platform): image for image in images}
    save_page(options.html, workspace=workspace, images=[*latest.values()], errors=errors, releases=releases)


def for_the_engine(workspace: Workspace, options: BuildOptions) -> BuildOptions:
    """The default platform is the engine's, since a remote one may have another architecture."""
    if not options.platform:
        with suppress(UnavailableError):  # A fault in the device file is named before a missing engine.
            return options.model_copy(update={"platform": connect(workspace.site).platform})
    return options


def _build_offline(
    workspace: Workspace, selectors: Sequence[str | Plan], options: BuildOptions
) -> Iterator[Result]:
    from vllm_kiln.commands.offline import opened_archive

    with opened_archive(workspace, selectors, options) as archive:
        yield from _build_plans(archive.workspace, [archive.plan], archive.options)


def _build_plans(workspace: Workspace, plans: Sequence[Plan], options: BuildOptions) -> Iterator[Result]:
    """Whatever can be known first is checked first. After that, no device's failure stops the others."""
    redact_arguments(list(options.vllm_arguments))
    source_date(workspace.site.environment)  # A bad SOURCE_DATE_EPOCH is refused here.
    destination = _checked_destination(workspace, plans, options)
    gate = destination.comparisons if destination else _checked_gate(workspace, plans, options)
    engine = connect(workspace.site)
    builder = _builder(engine, options)
    gate.find_typed_image(engine)
    if destination:
        destination.repository.check_writable()

    history = History(workspace.cache)
    with ExitStack() as stack:
        marks = [stack.enter_context(history.mark_as_building(plan.device)) for plan in plans]
        # Each build counts as failed until it ends, so that a killed one leaves no older image to be published.
        report = [_record_failure(workspace, plan, "it was interrupted, or still runs") for plan in plans]
        if options.report and options.report.is_file():
            save_report(options.report, report)
        for number, plan in enumerate(plans):
            try:
                with workspace.command(), marks[number]:
                    report[number] = _build_and_record(workspace, engine, plan, builder, gate, options)
                save_report(options.report, report)
                yield report[number]
                if destination:
                    with workspace.command():
                        release = destination.push(engine, report[number])
                    report[number] = release.images[0]
                    save_report(options.report, report)
                    yield release
                if worse := gate_error(report[number]):
                    yield worse
            except KilnError as error:
                report[number] = _entry_after(error, report[number], workspace, plan)
                save_report(options.report, report)
                yield error


def _checked_destination(
    workspace: Workspace, plans: Sequence[Plan], options: BuildOptions
) -> "Destination | None":
    if options.push is None:
        return None
    from vllm_kiln.commands.publish import Destination

    destination = Destination(workspace, options.push, options)
    for plan in plans:
        destination.check(plan.device)
    return destination


def _checked_gate(workspace: Workspace, plans: Sequence[Plan], options: BuildOptions) -> ComparisonGate:
    gate = ComparisonGate(workspace, options)
    for plan in plans:
        gate.check(plan.device)
    return gate


def _builder(engine: Engine, options: BuildOptions) -> Builder | None:
    """With none, the tool makes the layers itself."""
    if options.wants_buildx:
        return buildx_builder(engine, options.builder, options.cache_from, options.cache_to)
    return asked_builder(engine, options.engine)


def _build_and_record(
    workspace: Workspace,
    engine: Engine,
    plan: Plan,
    builder: Builder | None,
    gate: ComparisonGate,
    options: BuildOptions,
) -> Evidence:
    workspace.progress.timings.clear()
    build, error = build_and_test(engine, plan, builder, options)
    History(workspace.cache).remember_build(plan.device, build, plan.platform)
    if error:
        raise error
    try:
        is_early = is_tested_again_later(build.evidence, options)
        evidence = gate.add_comparisons(engine, build.evidence, only_typed=is_early)
    except KilnError as failure:
        failure.evidence = build.evidence
        raise
    if not gate_error(evidence):  # A worse image can be published as a candidate, but it is not `latest`.
        make_last_build(engine, plan, build)
    return evidence


def _record_failure(workspace: Workspace, plan: Plan, reason: str) -> Evidence:
    evidence = not_built(plan.device.name, reason, rehearsal=plan.device.rehearsal)
    History(workspace.cache).remember_build(plan.device, LastBuild(evidence=evidence), plan.platform)
    return evidence


def _entry_after(error: KilnError, entry: Evidence, workspace: Workspace, plan: Plan) -> Evidence:
    """The device's entry in the report, now that its build or its push has failed."""
    if error.evidence and error.evidence.scan:
        return entry.but(scan=error.evidence.scan)
    if entry.id:  # The image passed, and only its push failed.
        return entry
    failure: Evidence = error.evidence or _record_failure(workspace, plan, error.problem.splitlines()[0])
    error.evidence = failure
    return failure


def dry_run(
    workspace: Workspace, selectors: Sequence[str], options: BuildOptions
) -> list[tuple[Plan, LockState]]:
    if options.offline:
        raise UsageError("--dry-run changes nothing, and --offline must unpack its archive.", "Drop one.")
    site = workspace.site
    plans = plan_each(workspace, selectors, options)
    if not _checked_destination(workspace, plans, options):
        _checked_gate(workspace, plans, options)
    results = []
    for plan in plans:
        locker = plan.locker(site)
        locked = is_locked(options.locked, plan.device, site)
        # A hotfix starts from a release, so it needs no pin of a base or of a system package.
        state = check_lock(plan, site) if locked and not options.hotfix_of else locker.state()
        if locked and not state.is_fresh:
            raise locker.stale_error(state)
        if not state.is_fresh:
            locker.check_indexes()
        if not options.hotfix_of:
            check_before_build(locker, current_input_hash(plan.inputs, site))
        results.append((plan, state))
    return results
