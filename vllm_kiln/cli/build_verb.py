from __future__ import annotations

import argparse

import docker

from vllm_kiln.bases import probed_base
from vllm_kiln.building import ImageBuild
from vllm_kiln.cli import outcomes
from vllm_kiln.cli.main import explained, print_error, program_name
from vllm_kiln.cli.planning import is_locked, selected_plans
from vllm_kiln.cli.terminal import Terminal
from vllm_kiln.downloads.models import fetch_model
from vllm_kiln.engine.builders import choose_builder
from vllm_kiln.engine.client import connect
from vllm_kiln.engine.vendor_base import MissingBaseError
from vllm_kiln.errors import UnavailableError, UsageError
from vllm_kiln.evidence import ImageEvidence, not_built
from vllm_kiln.locking.device_locks import current_lock, lock_state, stale_lock_error
from vllm_kiln.paths import cache_folder
from vllm_kiln.proving import prove
from vllm_kiln.rendering.plan import Plan, base_reference
from vllm_kiln.rendering.standalone import standalone_context, write_context
from vllm_kiln.site.settings import Site, activate_site


def run(arguments: argparse.Namespace) -> int:
    site = activate_site()
    if arguments.no_smoke and arguments.require in ("cpu", "device"):
        raise UsageError(f"--require {arguments.require} needs the smoke test.", "Drop it, or --no-smoke.")
    plans = selected_plans(arguments, site, Terminal())
    if arguments.dry_run:
        for plan in plans:
            _describe(plan, arguments)
        return 0
    client = connect()
    if arguments.engine == "buildkit":
        choose_builder(client, arguments.engine)
    images, exit_codes = [], []
    for plan in plans:
        terminal = Terminal()
        try:
            evidence = _build_and_prove(plan, arguments, client, site, terminal)
            exit_codes.append(outcomes.conclude(evidence, arguments, terminal.timings))
        except Exception as error:  # One device's failure does not stop the others.
            explanation = explained(error)
            evidence = not_built(plan.device.name, explanation.problem.splitlines()[0])
            exit_codes.append(print_error(explanation))
        images.append(evidence)
        outcomes.save_report(arguments, images)
    return next((code for code in exit_codes if code), 0)


def _build_and_prove(
    plan: Plan, arguments: argparse.Namespace, client: docker.DockerClient, site: Site, terminal: Terminal
) -> ImageEvidence:
    options = outcomes.smoke_options(arguments, reuse=not arguments.no_cache)
    locked = is_locked(arguments, plan.device)
    try:
        base = probed_base(client, plan, site, terminal, arguments.engine, locked=locked)
    except MissingBaseError as error:
        raise _how_to_supply_the_base(error, plan) from None
    contents = base.contents if base else None
    lock = current_lock(plan.device, plan.platform, site, terminal, locked=locked, vendor_base=contents)
    if not arguments.no_smoke:  # A mistyped model should not cost a build.
        fetch_model(options.model or plan.device.spec.smoke.model, terminal)
    image = ImageBuild(plan, lock, client, site, terminal, arguments.engine, arguments.no_cache, base).run()
    evidence = prove(client, image, None if arguments.no_smoke else options, terminal)
    if evidence.evidence != "none":
        client.api.tag(image.id, plan.device.repository, "latest")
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
    print(f"  Base    {base_reference(spec, plan.platform) or spec.base.os_image}")
    print(f"  Layers  {', '.join(layer.name for layer in plan.layers)}")
    print(f"  Lock    {'none: it adds no package' if state.inputs.adds_nothing else lock}")
    print(f"  Checks  the audit{smoke}")
