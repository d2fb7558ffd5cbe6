from __future__ import annotations

import argparse
import os
from typing import TYPE_CHECKING

import docker

from vllm_kiln.ci.job_summary import write_job_summary
from vllm_kiln.cli import outcomes
from vllm_kiln.cli.build_choice import chosen_build, wants_buildx
from vllm_kiln.cli.main import explained, print_error, program_name
from vllm_kiln.cli.planning import is_locked, selected_plans
from vllm_kiln.cli.terminal import Terminal
from vllm_kiln.downloads.models import fetch_model
from vllm_kiln.engine.builders import choose_builder
from vllm_kiln.engine.client import connect
from vllm_kiln.engine.vendor_base import MissingBaseError
from vllm_kiln.errors import UnavailableError, UsageError
from vllm_kiln.evidence import ImageEvidence, not_built
from vllm_kiln.local_records import LastBuild, remember_build
from vllm_kiln.locking.device_locks import lock_state, stale_lock_error
from vllm_kiln.paths import cache_folder
from vllm_kiln.proving import prove, with_history
from vllm_kiln.publishing.tags import Tags
from vllm_kiln.redaction import redact
from vllm_kiln.rendering.input_hash import input_hash
from vllm_kiln.rendering.plan import Plan, base_reference
from vllm_kiln.rendering.standalone import standalone_context, write_context
from vllm_kiln.site.settings import Site, activate_site
from vllm_kiln.sizes import check_budget

if TYPE_CHECKING:
    from vllm_kiln.cli.pushing import Destination

_ONLY_WITH_PUSH = ("candidate", "accept_evidence", "revision", "forward_only", "sign_key", "sign_keyless")


def run(arguments: argparse.Namespace) -> int:
    site = activate_site()
    _refuse_contradictions(arguments)
    plans = selected_plans(arguments, site, Terminal())
    destination = _destination(arguments, plans, site)
    if arguments.dry_run:
        for plan in plans:
            _describe(plan, arguments)
        return 0
    client = connect()
    if arguments.engine == "buildkit" and not wants_buildx(arguments):
        choose_builder(client, arguments.engine)
    if destination:
        destination.repository.check_writable()
    images, exit_codes = _unfinished(plans, arguments), []
    for place, plan in enumerate(plans):
        evidence, exit_code = _build_and_conclude(plan, arguments, client, site)
        images[place] = evidence
        outcomes.save_report(arguments, images)
        if destination and not exit_code:
            try:
                images[place] = destination.push(client, evidence)
            except Exception as error:
                exit_code = print_error(explained(error))
            outcomes.save_report(arguments, images)
        exit_codes.append(exit_code)
    write_job_summary(images)
    return next((code for code in exit_codes if code), 0)


def _refuse_contradictions(arguments: argparse.Namespace) -> None:
    if arguments.no_smoke and arguments.require in ("cpu", "device"):
        raise UsageError(f"--require {arguments.require} needs the smoke test.", "Drop it, or --no-smoke.")
    if wants_buildx(arguments) and arguments.engine == "classic":
        raise UsageError("--builder, --cache-from and --cache-to need BuildKit.", "Drop --engine classic.")
    if arguments.release and (arguments.base_image or arguments.rehearse or wants_buildx(arguments)):
        raise UsageError(
            "--from builds on the release itself, with this engine.",
            "Drop --base-image, --rehearse, --builder, --cache-from and --cache-to.",
        )
    for name in () if arguments.push is not None else _ONLY_WITH_PUSH:
        if getattr(arguments, name):
            raise UsageError(f"--{name.replace('_', '-')} is about publishing.", "Add --push REPO.")


def _destination(arguments: argparse.Namespace, plans: list[Plan], site: Site) -> Destination | None:
    if arguments.push is None:
        return None
    from vllm_kiln.cli.pushing import Destination

    destination = Destination.of(arguments.push, arguments, site)
    for plan in plans:
        destination.check(plan.device)
    return destination


def _unfinished(plans: list[Plan], arguments: argparse.Namespace) -> list[ImageEvidence]:
    """Each build counts as failed until it ends, so that a killed one leaves no older image to be published."""
    images = []
    for device in (plan.device for plan in plans):
        images.append(not_built(device.name, "it was interrupted, or still runs", rehearsal=device.rehearsal))
        remember_build(device, LastBuild(evidence=images[-1]))
    if arguments.report and arguments.report.is_file():
        outcomes.save_report(arguments, images)
    return images


def _build_and_conclude(
    plan: Plan, arguments: argparse.Namespace, client: docker.DockerClient, site: Site
) -> tuple[ImageEvidence, int]:
    terminal, device = Terminal(), plan.device
    try:
        evidence = _build_and_prove(plan, arguments, client, site, terminal)
        exit_code = outcomes.conclude(evidence, arguments, terminal.timings)
    except Exception as error:  # One device's failure does not stop the others.
        explanation = explained(error)
        evidence = not_built(device.name, explanation.problem.splitlines()[0], rehearsal=device.rehearsal)
        exit_code = print_error(explanation)
        remember_build(device, LastBuild(evidence=evidence))
    return evidence, exit_code


def _build_and_prove(
    plan: Plan, arguments: argparse.Namespace, client: docker.DockerClient, site: Site, terminal: Terminal
) -> ImageEvidence:
    options = outcomes.smoke_options(arguments, reuse=not arguments.no_cache)
    try:
        build = chosen_build(plan, arguments, client, site, terminal)
    except MissingBaseError as error:
        raise _how_to_supply_the_base(error, plan) from None
    if not arguments.no_smoke:  # A mistyped model should not cost a build.
        fetch_model(options.model or plan.device.spec.smoke.model, terminal)
    built = build.run()
    check_budget(plan.device, built.layers)
    image = built.image
    evidence = prove(client, image, None if arguments.no_smoke else options, terminal)
    evidence = with_history(client, evidence, arguments.waive)
    if evidence.evidence != "none" and not evidence.held:
        client.api.tag(image.id, plan.device.repository, "latest")
    inputs, source = input_hash(plan), os.path.expanduser(arguments.vllm_source or "")
    # A hotfix is not what these inputs would build, so it must not take their candidate's tag.
    evidence = evidence.model_copy(
        update={"inputs": "" if arguments.release else inputs, "layers": built.layers}
    )
    source = os.path.abspath(source) if os.path.exists(source) else redact(source)
    remember_build(
        plan.device,
        LastBuild(
            evidence=evidence, inputs=inputs, base_image=arguments.base_image or "", vllm_source=source
        ),
    )
    return evidence


def _how_to_supply_the_base(error: MissingBaseError, plan: Plan) -> UnavailableError:
    device, folder = plan.device, cache_folder("rendered", plan.device.name)
    write_context(standalone_context(plan, lock_state(device, plan.platform)), folder)
    command = f"{program_name()} --device {device.name}"
    lines = [
        error.remedy if device.overridden else device.spec.base.obtain or error.remedy,
        f"Its Dockerfile is rendered: {folder / 'Dockerfile'}",
        f"Supply the base, as an image or a saved .tar or .tar.gz: {command} --base-image REF",
    ]
    if device.spec.rehearsal.stand_in:
        lines.append(f"Or try the recipe on a stand-in, with no card: {command} --rehearse")
    return UnavailableError(
        f"{device.name} needs its base image. {error.problem}", "\n".join(filter(None, lines))
    )


def _describe(plan: Plan, arguments: argparse.Namespace) -> None:
    spec, state = plan.device.spec, lock_state(plan.device, plan.platform)
    if not state.is_fresh and is_locked(arguments, plan.device):
        raise stale_lock_error(plan.device, state)
    lock = str(state.path) if state.is_fresh else f"{state.staleness}; it would be refreshed"
    smoke = "" if arguments.no_smoke else f", and smoke with {arguments.model or spec.smoke.model}"
    print(f"{plan.device.name}: would build vLLM {spec.vllm.version} for {plan.platform}")
    print(f"  Base    {arguments.release or base_reference(spec, plan.platform) or spec.base.os_image}")
    print(f"  Layers  {'hotfix' if arguments.release else ', '.join(layer.name for layer in plan.layers)}")
    print(f"  Lock    {'none: it adds no package' if state.inputs.adds_nothing else lock}")
    print(f"  Checks  the audit{smoke}")
    if arguments.push:
        print(f"  Push    {arguments.push}, as {Tags(plan.device.name, spec.vllm.version).series}-*")
