"""Audit an image, smoke-test it, and keep the evidence."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from vllm_kiln._util import paths
from vllm_kiln._util.cache import Log
from vllm_kiln._util.files import file_sha256, value_sha256, write_atomically
from vllm_kiln._util.masking import redact_arguments
from vllm_kiln._util.version import __version__
from vllm_kiln.building.manifest import Manifest
from vllm_kiln.devices.device import Device
from vllm_kiln.downloads.models import fetch_model
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.machine import machine_of
from vllm_kiln.errors import SmokeError
from vllm_kiln.evidence.records import Check, Evidence, Host, failures, level_of, skipped
from vllm_kiln.host.machine import Machine
from vllm_kiln.host.remedies import blames_the_run
from vllm_kiln.proving import known_answers, own_entrypoint, weightless
from vllm_kiln.proving.auditing import audit_foreign_image, audit_own_image
from vllm_kiln.proving.companions import with_companions
from vllm_kiln.proving.explaining import Proof, device_changes, explanation
from vllm_kiln.proving.history import History
from vllm_kiln.proving.injecting import UNNAMED, Injection, manifest_and_injection
from vllm_kiln.proving.patched_files import PatchRecord, not_imported, read_patch_record
from vllm_kiln.proving.placement import SmokeOptions, place, simulated
from vllm_kiln.proving.setup import SmokeSetup, model_in_image
from vllm_kiln.proving.smoke import CHECKS, SmokeResult, run_smoke
from vllm_kiln.proving.team_programs import TEAM_RUN, FindDevice, team_programs
from vllm_kiln.proving.verdicts import applied_patches
from vllm_kiln.site.site import Site

__all__ = ["Proof", "prove"]

_NEEDS_ITS_CARD = (
    "If this vLLM starts only on its accelerator, test it on a host that has one, with --device."
)
_DECLARE_THE_CARD = (
    "If this vLLM starts only on its accelerator, test it on a host that has one. To build it on other hosts with "
    "the audit alone, set smoke.needs_card = true in the device file."
)
_NO_WEIGHTS = "--no-weights was given, so no real model was served"
# The failure of one of these comes from what the server computes, and not from how it runs.
_OF_THE_ANSWERS = {"known-answers", "prompts", "correctness", "float32", "float16", "patched-files"}


def prove(
    engine: Engine,
    image: Image,
    options: SmokeOptions | None,
    *,
    reuse: bool = False,
    device: Device | None = None,
    no_weights: bool = False,
    find_device: FindDevice = lambda name: None,
) -> Proof:
    """Audit the image and, given `options`, smoke-test it. With `reuse`, an earlier pass of that test will do.

    `device` is for an image that we did not build. With `no_weights`, models are only tested from their small files.
    `find_device` gives the device file, which alone has `smoke.run` and the paths of `smoke.models`.
    """
    site = engine.site
    manifest, injection = manifest_and_injection(engine, image, device)
    needs_device_file = manifest.lent or manifest.spec.smoke.run or weightless.lists_folders(manifest)
    if device and not needs_device_file:
        site.progress.note(f"--device is not used: {image.reference} carries its own, {manifest.device}.")
    machine = machine_of(engine, image, manifest.spec.hardware)
    listed = weightless.listed_models(manifest, image.id, lambda name: device or find_device(name), site)
    setup = None
    trials = []
    if options:
        trials = weightless.plan_trials(
            site, image.id, manifest, injection, options, machine, listed, alone=no_weights
        )
    if options and not no_weights:
        programs = team_programs(manifest, options.run, lambda name: device or find_device(name), site)
        setup = _smoke_setup(engine, image, manifest, injection, options, machine)
        setup = replace(setup, team_checks=(*setup.team_checks, *programs))
    evidence = _blank_evidence(engine, image, manifest, setup, machine)
    if no_weights:
        evidence = _about_trials(evidence, trials)
    stored = _stored_path(evidence, setup, trials, site)
    may_reuse = options is None or (reuse and not options.keep)
    if setup and setup.runs_team_programs:  # Nothing tells which files they read.
        may_reuse = False
    earlier = _earlier_pass(stored, image, site) if may_reuse else None
    if earlier:
        return Proof(earlier.but(image=image.reference, reused=True))

    patches = read_patch_record(engine, image)
    evidence = evidence.but(patches_skipped=patches.out_of_range)
    if manifest.lent:
        proof = audit_foreign_image(engine, injection, evidence)
    else:
        proof = audit_own_image(engine, image, evidence, reuse=reuse)
    if no_weights and not proof.error:
        proof = Proof(_smoke_skipped(proof.evidence, _NO_WEIGHTS))
    else:
        proof = _smoke_after_audit(engine, image, proof, setup, patches)
    proof = _try_without_weights(engine, proof, trials, alone=no_weights)

    timings = {phase: round(seconds, 1) for phase, seconds in site.progress.timings.items()}
    evidence = proof.evidence.but(timings=timings)
    History(site.cache).remember(evidence)
    if proof.error:
        stored.unlink(missing_ok=True)  # An earlier pass no longer counts.
    else:
        write_atomically(stored, evidence.model_dump_json())
    return Proof(evidence, proof.error)


def _earlier_pass(stored: Path, image: Image, site: Site) -> Evidence | None:
    verdict = History(site.cache).verdict(image.id)
    if verdict.best and not verdict.is_blocked:
        with suppress(OSError, ValidationError):
            return Evidence.model_validate_json(stored.read_bytes())
    return None


def _smoke_after_audit(
    engine: Engine, image: Image, audit: Proof, setup: SmokeSetup | None, patches: PatchRecord
) -> Proof:
    if audit.error:
        return Proof(_smoke_skipped(audit.evidence, "the audit failed"), audit.error)
    if setup is None:
        return Proof(_smoke_skipped(audit.evidence, "--no-smoke was given"))
    if setup.placement.level == "static":
        return _not_served(audit.evidence, setup)
    if setup.manifest.lent:
        return _smoke_foreign_image(engine, image, audit.evidence, setup)
    return _smoke(engine, audit.evidence, replace(setup, patched_files=tuple(patches.python_files)))


def _smoke_setup(
    engine: Engine,
    image: Image,
    manifest: Manifest,
    injection: Injection,
    options: SmokeOptions,
    machine: Machine,
) -> SmokeSetup:
    site = engine.site
    placement = place(manifest, options, machine)
    checks = {check.name: check for check in manifest.spec.smoke.checks}
    # A check from --checks never replaces one of the image's own, so no flag weakens the gate.
    for check in options.team_checks():
        if checks.setdefault(check.name, check) != check:
            name = f"{check.name} (--checks)"
            checks[name] = check.model_copy(update={"name": name})
    if options.cards and not placement.accelerator:
        site.progress.note(f"--cards is not used: {image.reference} computes on the CPU.")

    in_image = model_in_image(engine, image.id, manifest, injection, options.model)
    traits = None
    if in_image:
        model, traits = in_image
    elif manifest.model and not options.model:
        problem = f"{image.reference} lacks its own model, which belongs in {manifest.model.folder}."
        raise SmokeError(problem, "Build it again.")
    else:
        model = fetch_model(options.model or placement.own_model(manifest), site)
    setup = SmokeSetup(
        image.id, manifest, model, options, placement, injection, tuple(checks.values()), traits
    )
    setup = replace(setup, is_emulated=image.platform != engine.platform)
    return setup if placement.level == "static" else with_companions(engine, setup, machine)


def _blank_evidence(
    engine: Engine, image: Image, manifest: Manifest, setup: SmokeSetup | None, machine: Machine
) -> Evidence:
    host = Host(
        cpu=machine.cpu_name(),
        architecture=machine.architecture,
        cores=machine.cores,
        cpu_features=machine.cpu_features(),
    )
    labels = {} if manifest.lent else image.labels
    evidence = Evidence(
        device=manifest.device,
        image=image.reference,
        id=image.id,
        rehearsal=manifest.rehearsal,
        built_by_kiln=not manifest.lent,
        simulated=simulated(manifest),
        size=image.size,
        platform=image.platform,
        emulated=image.platform != engine.platform,
        host=host,
        base_digest=labels.get("org.opencontainers.image.base.digest", ""),
        lock=labels.get("io.vllm-kiln.lock", ""),
        commit=labels.get("org.opencontainers.image.revision", ""),
        hotfix_of=labels.get("io.vllm-kiln.hotfix-of", ""),
        **manifest.release_facts,
    )
    if setup is None:
        return evidence
    return evidence.but(
        model=setup.model.name,
        model_revision=setup.model.revision,
        serve_flags=redact_arguments(setup.all_arguments),
        limited_by=setup.placement.limited_by,
        accelerator=setup.placement.accelerator,
    )


def _smoke_skipped(evidence: Evidence, reason: str) -> Evidence:
    checks = [*evidence.checks, *(skipped(name, reason) for name in CHECKS)]
    return evidence.but(checks=checks, limited_by=reason, accelerator=None)


def _not_served(evidence: Evidence, setup: SmokeSetup) -> Proof:
    reason = setup.placement.limited_by
    evidence = _smoke_skipped(evidence, reason)
    if setup.placement.is_declared:
        return Proof(evidence)
    problem = f"{evidence.image} passed the audit, but this host cannot run its smoke test. {reason}"
    return Proof(evidence, SmokeError(problem, "Test it on another host, or build it with --no-smoke."))


def _stored_path(
    evidence: Evidence, setup: SmokeSetup | None, trials: Sequence[weightless.Trial], site: Site
) -> Path:
    test = {"id", "model", "model_revision", "serve_flags", "host", "accelerator", "limited_by"}
    # In a checkout the checks change while the version stays.
    sources = sorted(
        [*Path(__file__).parent.glob("*.py"), *paths.IN_IMAGE_SCRIPTS.glob("*.py"), known_answers.FILE]
    )
    tool = [__version__, *map(file_sha256, sources)]
    asked = None
    if setup:
        digests = [check.digest for check in setup.team_checks]
        asked = [float(setup.options.timeout), digests, bool(setup.why_uncompared)]
    models = [[trial.name, trial.revision] for trial in trials]
    key = value_sha256([evidence.model_dump(include=test), asked, models, tool])
    return site.cache.folder("evidence") / f"{key}.json"


def _smoke_foreign_image(engine: Engine, image: Image, evidence: Evidence, setup: SmokeSetup) -> Proof:
    with engine.site.progress.step("Try the image's own entrypoint", "smoke") as step:
        check = own_entrypoint.check_entrypoint(engine, image, setup)
        step.failed = check.status == "failed"
    evidence = evidence.but(checks=[*evidence.checks, check])
    if check.status == "passed":
        return _smoke(engine, evidence, setup.through_own_entrypoint())
    if check.status == "skipped":
        simulated = [*evidence.simulated, f"ours took the place of its entrypoint, because {check.detail}"]
        return _smoke(engine, evidence.but(simulated=simulated), setup)
    problem = f"{evidence.image} failed the smoke test:\n  {check.name}: {check.detail}"
    error = SmokeError(
        problem, "`docker run` cannot start this image. Correct its ENTRYPOINT, or add that file."
    )
    return Proof(_smoke_skipped(evidence, "the entrypoint cannot be run").but(evidence="none"), error)


def _smoke(engine: Engine, evidence: Evidence, setup: SmokeSetup) -> Proof:
    site = engine.site
    log = site.cache.new_log(evidence.device, "smoke")
    with site.progress.step(f"Smoke-test with {setup.model.name}", "smoke") as step:
        result = run_smoke(engine, setup, log)
        checks = _excuse_refused_start(result, log.text())
        step.failed = bool(failures(checks))
    server = result.server
    workers = [process for process in server.processes if "worker" in process.roles]
    evidence = evidence.but(
        checks=[*evidence.checks, *checks],
        evidence=level_of(evidence.checks, checks, setup.placement.level),
        lent_kernels=setup.substitutes_kernels,
        patches_run=applied_patches(server.processes),
        patched_files_not_imported=not_imported(setup.patched_files, server.processes),
        answer=server.answer,
        platform_class=(workers[0].platform or "") if workers else "",
        dtype=server.config.dtype or "",
        tensor_parallel_size=server.config.tensor_parallel_size,
    )
    if step.failed:
        return Proof(evidence, _smoke_error(evidence, result, log, site))
    scored = [witness.model for witness in result.witnesses if witness.witness == "transformers"]
    compared_model = scored[0] if setup.why_uncompared else ""
    return Proof(evidence.but(witnesses=result.witnesses, compared_model=compared_model))


def _about_trials(evidence: Evidence, trials: Sequence[weightless.Trial]) -> Evidence:
    """For a run that has no other model. These say which later run is the same test."""
    flags = next((trial.flags for trial in trials if trial.setup), [])
    return evidence.but(
        model=", ".join(trial.name for trial in trials),
        model_revision=", ".join(trial.revision for trial in trials),
        serve_flags=flags,
    )


def _try_without_weights(
    engine: Engine, proof: Proof, trials: Sequence[weightless.Trial], *, alone: bool
) -> Proof:
    """A trial can take the level away, and never raises it: no real weights run."""
    site = engine.site
    for trial in trials:
        evidence = proof.evidence
        obstacle = "an earlier check failed" if proof.error else trial.obstacle
        if obstacle:
            error = proof.error
            if alone and not error:
                error = SmokeError(f"{trial.name} cannot be tested here: {obstacle}")
            elif not error:
                site.progress.note(f"{trial.name}, of smoke.models, is not tested: {obstacle}")
            proof = Proof(evidence.but(checks=[*evidence.checks, *trial.skipped(obstacle)]), error)
            continue
        log = site.cache.new_log(evidence.device, "no-weights")
        with site.progress.step(f"Test {trial.name} with no weights", "smoke") as step:
            result = weightless.run_trial(engine, trial, log)
            step.failed = bool(failures(result.checks))
        evidence = evidence.but(
            checks=[*evidence.checks, *result.checks],
            without_weights=[*evidence.without_weights, result.model],
        )
        if step.failed:
            proof = Proof(evidence.but(evidence="none"), _trial_error(evidence, trial, result, log, site))
        else:
            proof = Proof(evidence)
    return proof


def _trial_error(
    evidence: Evidence, trial: weightless.Trial, result: weightless.TrialResult, log: Log, site: Site
) -> SmokeError:
    assert trial.setup is not None
    manifest = trial.setup.manifest
    remedies = [*result.remedies, device_changes(manifest, evidence.patches_skipped)]
    command = _command(evidence, manifest, ["--no-weights", *trial.setup.options.flags()], site)
    stage = f"test of {trial.name} with no weights"
    return SmokeError(*explanation(evidence, stage, log, command, remedies, shows_log=result.has_broken_down))


def _command(evidence: Evidence, manifest: Manifest, flags: Sequence[str], site: Site) -> str:
    words = ["smoke", "--image", evidence.image]
    if manifest.lent and manifest.device != UNNAMED:
        words += ["--device", manifest.device]
    return f"{site.command} {shlex.join([*words, *flags])}"


def _excuse_refused_start(result: SmokeResult, log: str) -> list[Check]:
    """A server may refuse to start for a reason that says nothing about the image. That must not block it."""
    setup = result.server.setup
    if not result.server.died_at_start:
        return result.checks
    is_portable = setup.substitutes_kernels or setup.manifest.spec.serve.portable
    is_declined = is_portable and setup.traits["is_quantised"]
    is_vendors_fork = setup.placement.falls_back and setup.manifest.spec.vllm.source == "base"
    is_users_choice = bool(setup.options.model or setup.options.vllm_arguments) and blames_the_run(log)
    if not (is_declined or is_vendors_fork or is_users_choice):
        return result.checks
    health, *others = result.checks
    return [health.model_copy(update={"inconclusive": True}), *others]


def _smoke_error(evidence: Evidence, result: SmokeResult, log: Log, site: Site) -> SmokeError:
    setup = result.server.setup
    manifest = setup.manifest
    remedies = list(result.remedies)
    if setup.substitutes_kernels and result.server.died_at_start:
        remedies.append(_NEEDS_ITS_CARD if manifest.lent else _DECLARE_THE_CARD)
    problems = failures(evidence.checks)
    is_wrong_answer = any(check.name in _OF_THE_ANSWERS and not check.inconclusive for check in problems)
    if is_wrong_answer:
        remedies.append(device_changes(manifest, evidence.patches_skipped))
    command = _command(evidence, manifest, setup.options.flags(), site)
    is_teams_program = all(check.name.startswith(TEAM_RUN) for check in problems)  # It has its own output.
    has_broken_down = result.has_lost_a_server or not (is_wrong_answer or is_teams_program)
    return SmokeError(*explanation(evidence, "smoke test", log, command, remedies, shows_log=has_broken_down))
