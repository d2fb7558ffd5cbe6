"""Audit an image, smoke-test it, and keep the evidence."""

import json
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from vllm_kiln import __version__
from vllm_kiln._util import paths
from vllm_kiln._util.cache import Log
from vllm_kiln._util.files import file_sha256, value_sha256, write_atomically
from vllm_kiln._util.masking import redact_arguments
from vllm_kiln._util.remedies import remedies_for
from vllm_kiln._util.tables import Record
from vllm_kiln.building.manifest import DEVICE_FILE, Manifest
from vllm_kiln.devices.catalog import Device
from vllm_kiln.downloads.models import fetch_model
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.containers import read_image_file, run_to_end
from vllm_kiln.engine.launch import Launch
from vllm_kiln.engine.machine import machine_of
from vllm_kiln.errors import BuildError, KilnError, SmokeError, last_lines
from vllm_kiln.evidence.records import Check, Evidence, Host, failed, failures, level_of, passed, skipped
from vllm_kiln.host.machine import Machine
from vllm_kiln.proving.history import History
from vllm_kiln.proving.lending import UNNAMED, Loan, manifest_and_loan
from vllm_kiln.proving.placement import SmokeOptions, place, simulated, why_not_portable
from vllm_kiln.proving.setup import OFFLINE, SmokeSetup, model_in_image
from vllm_kiln.proving.smoke import CHECKS, run_smoke
from vllm_kiln.proving.verdicts import applied_patches
from vllm_kiln.site.site import Site

_AUDIT = ("-m", "vllm_kiln_plugin.audit")
_AUDIT_SECONDS = 900
_NEEDS_ITS_CARD = "If this vLLM cannot start without its card, test it on a host that has one, with --device."
_ENTRYPOINT = ["python", "-m", "vllm_kiln_plugin.entrypoint"]


class _AuditOutput(Record):
    format: Literal[1]
    checks: list[Check]


@dataclass(frozen=True)
class Proof:
    evidence: Evidence
    error: KilnError | None = None
    """It explains the failed checks. It names local paths, so it is never stored."""


def prove(
    engine: Engine,
    image: Image,
    options: SmokeOptions | None,
    *,
    reuse: bool = False,
    device: Device | None = None,
) -> Proof:
    """Audit the image and, given `options`, smoke-test it. With `reuse`, an earlier pass of that test will do.

    `device` is for an image that we did not build.
    """
    site, (manifest, loan) = engine.site, manifest_and_loan(engine, image, device)
    if device and not manifest.lent:
        site.progress.note(f"--device is not used: {image.reference} carries its own, {manifest.device}.")
    machine = machine_of(engine, image, manifest.spec.hardware)
    setup = _smoke_setup(engine, image, manifest, loan, options, machine) if options else None
    evidence = _blank_evidence(engine, image, manifest, setup, machine)
    stored, verdict = _stored_path(evidence, setup, site), History(site.cache).verdict(image.id)
    if verdict.best and not verdict.is_held and (options is None or (reuse and not options.keep)):
        with suppress(OSError, ValidationError):
            earlier = Evidence.model_validate_json(stored.read_bytes())
            return Proof(earlier.but(image=image.reference, reused=True))

    proof = _audited_with_loan(engine, loan, evidence) if manifest.lent else _audited(engine, image, evidence)
    if proof.error:
        proof = Proof(_smoke_skipped(proof.evidence, "the audit failed"), proof.error)
    elif setup and setup.placement.level != "static":
        proof = _smoked(engine, proof.evidence, setup)
    else:
        reason = setup.placement.limited_by if setup else "--no-smoke was given"
        proof = Proof(_smoke_skipped(proof.evidence, reason))

    timings = {phase: round(seconds, 1) for phase, seconds in site.progress.timings.items()}
    evidence = proof.evidence.but(timings=timings)
    History(site.cache).remember(evidence)
    if evidence.evidence == "none":
        stored.unlink(missing_ok=True)  # An earlier pass no longer counts.
    else:
        write_atomically(stored, evidence.model_dump_json())
    return Proof(evidence, proof.error)


def _smoke_setup(
    engine: Engine, image: Image, manifest: Manifest, loan: Loan, options: SmokeOptions, machine: Machine
) -> SmokeSetup:
    site, placement = engine.site, place(manifest, options, machine)
    checks = {it.name: it for it in manifest.spec.smoke.checks}
    for check in options.team_checks():  # None replaces one of the image's own, so no flag weakens the gate.
        if checks.setdefault(check.name, check) != check:
            name = f"{check.name} (--checks)"
            checks[name] = check.model_copy(update={"name": name})
    if options.cards and not placement.accelerator:
        site.progress.note(f"--cards is not used: {image.reference} computes on the CPU.")
    inside, small = (
        model_in_image(engine, image.id, manifest, loan, options.model),
        placement.own_model(manifest),
    )
    if manifest.model and not (inside or options.model):
        problem = f"{image.reference} lacks its own model, which belongs in {manifest.model.folder}."
        raise SmokeError(problem, "Build it again.")
    model, traits = inside or (fetch_model(options.model or small, site), None)
    setup = SmokeSetup(image.id, manifest, model, options, placement, loan, tuple(checks.values()), traits)
    setup = replace(setup, is_emulated=image.platform != engine.platform)
    if (inside or options.model) and (why := setup.obstacle_to_reference(machine.free_memory())):
        return replace(setup, control=fetch_model(small, site), why_uncompared=why)
    return setup


def _blank_evidence(
    engine: Engine, image: Image, manifest: Manifest, setup: SmokeSetup | None, machine: Machine
) -> Evidence:
    cpu, features = machine.cpu_name(), machine.cpu_features()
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
        host=Host(cpu=cpu, architecture=machine.architecture, cores=machine.cores, cpu_features=features),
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


def _stored_path(evidence: Evidence, setup: SmokeSetup | None, site: Site) -> Path:
    test = {"id", "model", "model_revision", "serve_flags", "host", "accelerator", "limited_by"}
    # In a checkout the checks change while the version stays.
    sources = sorted([*Path(__file__).parent.glob("*.py"), *paths.IN_IMAGE_SCRIPTS.glob("*.py")])
    tool = [__version__, *map(file_sha256, sources)]
    asked = setup and [
        float(setup.options.timeout),
        [it.digest for it in setup.team_checks],
        bool(setup.control),
    ]
    key = value_sha256([evidence.model_dump(include=test), asked, tool])
    return site.cache.folder("evidence") / f"{key}.json"


def _audited(engine: Engine, image: Image, evidence: Evidence) -> Proof:
    log, checks = engine.site.cache.new_log(evidence.device, "audit"), []
    with engine.site.progress.step("Audit the image", "audit") as step:
        output = run_to_end(engine, Launch(evidence.id, "audit", _AUDIT, "python", OFFLINE), _AUDIT_SECONDS)
        log.write(output.stdout + output.stderr)
        with suppress(ValidationError):
            checks = _AuditOutput.model_validate(output.printed_json()).checks
        crashed = not failures(checks) and (output.exit_code != 0 or level_of(checks, []) == "none")
        if crashed:
            checks.insert(0, failed("audit", f"the audit gave no verdict: {output.last_words()}"))
        spec = json.loads(read_image_file(engine, evidence.id, DEVICE_FILE) or b"")["spec"]
        checks.append(check_settings(spec, image.config))
        step.failed = bool(failures(checks))
    evidence = evidence.but(checks=checks, evidence=level_of(checks, []))
    if not step.failed:
        return Proof(evidence)
    command = shlex.join([engine.command, "run", "--rm", "--entrypoint", "python", evidence.image, *_AUDIT])
    # An audit that ran says everything in its checks.
    return Proof(evidence, BuildError(*_explanation(evidence, "audit", log, command, shows_log=crashed)))


def _audited_with_loan(engine: Engine, loan: Loan, evidence: Evidence) -> Proof:
    """Working images have clashes too, and nothing says which were meant. So they are shown, and not judged."""
    with engine.site.progress.step("Audit the image", "audit"):
        output = run_to_end(
            engine, loan.given_to(Launch(evidence.id, "audit", _AUDIT, "python", OFFLINE)), _AUDIT_SECONDS
        )
        try:
            found = _AuditOutput.model_validate(output.printed_json()).checks
        except ValidationError:
            problem = f"the audit gave no verdict: {output.last_words()}"
            error = BuildError(
                f"{evidence.image}: {problem}", "The image's Python must be able to import `packaging`."
            )
            return Proof(evidence.but(checks=[failed("audit", problem)]), error)
    checks = [
        skipped(it.name, f"seen, and not judged: {it.detail}") if it.status == "failed" else it
        for it in found
    ]
    checks.append(skipped("settings", "vllm-kiln did not build the image, so nothing was declared"))
    findings = [f"{check.name}: {check.detail}" for check in failures(found)]
    return Proof(evidence.but(checks=checks, findings=findings, evidence=level_of(checks, [])))


def _smoked(engine: Engine, evidence: Evidence, setup: SmokeSetup) -> Proof:
    site, log = engine.site, engine.site.cache.new_log(evidence.device, "smoke")
    with site.progress.step(f"Smoke-test with {setup.model.name}", "smoke") as step:
        test = run_smoke(engine, setup, log)
        step.failed = bool(failures(test.checks))
    death = test.death_at_start
    is_lent_kernels = setup.manifest.lent and not setup.placement.accelerator
    if (
        (setup.placement.falls_back or is_lent_kernels)
        and death
        and (why := why_not_portable(setup.manifest, death, log.text()))
    ):
        site.progress.note(f"Stopping at `static` evidence. {why} Log: {log.path}")
        return Proof(_smoke_skipped(evidence, f"{why} {setup.placement.limited_by}"))
    evidence = evidence.but(
        checks=[*evidence.checks, *test.checks],
        evidence=level_of(evidence.checks, test.checks, setup.placement.level),
        patches_run=applied_patches(test.processes),
        answer=test.answer,
        platform_class=next((p.platform or "" for p in test.processes if "worker" in p.roles), ""),
        dtype=test.config.dtype or "",
        tensor_parallel_size=test.config.tensor_parallel_size,
    )
    if setup.control:
        scored = next(check for check in test.checks if check.name == "correctness")
        is_unscored = scored.status == "skipped"
        changes = (
            {"limited_by": f"No answer was compared: {scored.detail}"}
            if is_unscored
            else {"compared_model": setup.control.name}
        )
        evidence = evidence.but(**changes)
    if not step.failed:
        return Proof(evidence)
    test.remedies += [_NEEDS_ITS_CARD] if is_lent_kernels and death else []
    lender = (
        ["--device", setup.manifest.device]
        if setup.manifest.lent and setup.manifest.device != UNNAMED
        else []
    )
    command = (
        f"{site.command} {shlex.join(['smoke', '--image', evidence.image, *lender, *setup.options.flags()])}"
    )
    return Proof(evidence, SmokeError(*_explanation(evidence, "smoke test", log, command, *test.remedies)))


def _explanation(
    evidence: Evidence, stage: str, log: Log, command: str, *remedies: str, shows_log: bool = True
) -> tuple[str, str]:
    listed = "\n".join(f"  {check.name}: {check.detail}" for check in failures(evidence.checks))
    problem = f"{evidence.image} failed the {stage}:\n{listed}"
    if shows_log and log.text().strip():
        problem += f"\nThe log ends:\n{last_lines(log.text())}"
    advice = [*remedies, *remedies_for(f"{listed}\n{log.text()}"), f"Log: {log.path}"]
    if (collected := log.path.with_suffix("")).is_dir():
        advice.append(f"The container's own logs: {collected}")
    return problem, "\n".join(dict.fromkeys(filter(None, [*advice, f"Reproduce: {command}"])))


def check_settings(spec: Mapping[str, Any], config: Mapping[str, Any]) -> Check:
    """Compare the device that an image records with the `Config` of `docker inspect`."""
    serve = spec.get("serve", {})
    portable = {"KILN_PORTABLE": "1"} if serve.get("portable") else {}
    wanted = {"HOME": "/home/kiln", **portable, **spec.get("env", {})}
    found = dict(entry.partition("=")[::2] for entry in config.get("Env") or ())
    # The value that was found is not shown: nothing has checked that it is no secret.
    problems = [
        f"{name} should be {value!r}, but {'has another value' if name in found else 'is not set'}"
        for name, value in wanted.items()
        if found.get(name) != value
    ]
    user = config.get("User") or "root"
    if user != serve.get("user"):
        problems.append(f"the user is {user}, but serve.user is {serve.get('user')}")
    entrypoint = list(config.get("Entrypoint") or ())
    if entrypoint[-len(_ENTRYPOINT) :] != _ENTRYPOINT:  # An init, such as tini, may come first.
        program = entrypoint[0] if entrypoint else "nothing"
        problems.append(f"the entrypoint runs {program}, and does not end in `{' '.join(_ENTRYPOINT)}`")
    if problems:
        return failed("settings", "; ".join(problems))
    return passed("settings", f"the user {user}, the entrypoint and {', '.join(wanted)} are as declared")
