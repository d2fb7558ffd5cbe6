"""Audit an image, smoke-test it, and keep the evidence."""

from __future__ import annotations

import json
import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Literal

import docker
from pydantic import ValidationError

from vllm_kiln import __version__, paths
from vllm_kiln.downloads.models import fetch_model
from vllm_kiln.engine.client import Image
from vllm_kiln.engine.containers import Deadline, Launch, read_image_file, run_to_end
from vllm_kiln.engine.latest_tag import follow_verdict
from vllm_kiln.errors import BuildError, KilnError, SmokeError, last_lines
from vllm_kiln.evidence import (
    Check,
    Diagnosis,
    ImageEvidence,
    Record,
    failed,
    failures,
    level_of,
    skipped,
)
from vllm_kiln.files import file_sha256, value_sha256, write_atomically
from vllm_kiln.host.machine import Machine
from vllm_kiln.image_manifest import DEVICE_FILE, Manifest, read_manifest
from vllm_kiln.image_settings import check_settings
from vllm_kiln.local_records import local_verdict, remember_record, remember_waiver
from vllm_kiln.progress import Progress, StepLog
from vllm_kiln.redaction import redact_arguments
from vllm_kiln.remedies import remedies_for
from vllm_kiln.smoke.options import SmokeOptions
from vllm_kiln.smoke.patch_states import applied_patches
from vllm_kiln.smoke.placement import place, simulated, why_not_portable
from vllm_kiln.smoke.run import CHECKS, OFFLINE, OPERATORS, SmokePlan, run_smoke
from vllm_kiln.smoke.server import last_words, printed_json

_AUDIT = ("-m", "vllm_kiln_plugin.audit")
_AUDIT_SECONDS = 900


class _AuditOutput(Record):
    format: Literal[1]
    checks: list[Check]


class _StepFailedError(Exception):
    """Shows a step as failed, though its failed checks are returned and not raised."""


def prove(
    client: docker.DockerClient, image: Image, options: SmokeOptions | None, progress: Progress
) -> ImageEvidence:
    """Audit the image and, given `options`, smoke-test it. Failed checks are in the result."""
    manifest = read_manifest(client, image)
    evidence = _unproved(image, manifest)
    plan = _smoke_plan(image, manifest, options, progress) if options else None
    if plan:
        evidence = _with_settings(evidence, plan)
    stored = _stored_path(evidence, options)
    verdict = local_verdict(image.id)
    still_passes = verdict.best is not None and not verdict.is_held
    if still_passes and (options is None or (options.reuse and not options.keep)):
        with suppress(OSError, ValidationError):
            earlier = ImageEvidence.model_validate_json(stored.read_bytes())
            return earlier.model_copy(update={"image": image.reference, "reused": True})

    evidence = _audited(client, evidence, progress)
    if failures(evidence.checks):
        evidence = _unsmoked(evidence, "the audit failed")
    elif not plan:
        evidence = _unsmoked(evidence, "--no-smoke was given")
    elif plan.placement.level == "static":
        evidence = _unsmoked(evidence, plan.placement.limited_by)
    else:
        evidence = _smoked(client, evidence, manifest, plan, progress)
    timings = {phase: round(seconds, 1) for phase, seconds in progress.timings.items()}
    evidence = evidence.model_copy(update={"timings": timings})
    remember_record(evidence)
    if evidence.evidence == "none":
        stored.unlink(missing_ok=True)  # An earlier pass no longer stands.
    else:
        write_atomically(stored, evidence.model_dump_json())
    return evidence


def with_history(client: docker.DockerClient, evidence: ImageEvidence, waiver: str | None) -> ImageEvidence:
    """Add what this machine's other records say of the image, and make the local `latest` tag agree."""
    remember_waiver(local_verdict(evidence.id), waiver)
    verdict = local_verdict(evidence.id)
    follow_verdict(client, evidence.id, is_held=verdict.is_held)
    if evidence.evidence == "none":
        return evidence
    waivers = verdict.best.waivers if verdict.best else []
    return evidence.model_copy(update={"held": str(verdict.hold("The image") or ""), "waivers": waivers})


def failure(evidence: ImageEvidence) -> KilnError | None:
    """The error that explains the failed checks, if there are any."""
    listed = "\n".join(f"  {check.name}: {check.detail}" for check in failures(evidence.checks))
    if not listed:
        return None
    subject, diagnosis = evidence.image or evidence.device, evidence.diagnosis
    if diagnosis is None:
        in_smoke = all(check.name in (*CHECKS, OPERATORS) for check in failures(evidence.checks))
        return (SmokeError if in_smoke else BuildError)(f"{subject} failed these checks:\n{listed}")
    log = diagnosis.log.read_text(encoding="utf-8") if diagnosis.log.exists() else ""
    kind, stage = (BuildError, "audit") if diagnosis.stage == "audit" else (SmokeError, "smoke test")
    problem = f"{subject} failed the {stage}:\n{listed}"
    # An audit that ran says everything in its checks.
    if log.strip() and (kind is SmokeError or evidence.checks[0].name == "audit"):
        problem += f"\nThe log ends:\n{last_lines(log)}"
    advice = [*remedies_for(f"{listed}\n{log}"), f"Log: {diagnosis.log}"]
    if (collected := diagnosis.log.with_suffix("")).is_dir():
        advice.append(f"The container's own logs: {collected}")
    return kind(problem, "\n".join([*advice, f"Reproduce: {diagnosis.command}"]))


def _smoke_plan(image: Image, manifest: Manifest, options: SmokeOptions, progress: Progress) -> SmokePlan:
    serve, smoke = manifest.spec.serve, manifest.spec.smoke
    placement = place(manifest, options, Machine())
    if options.cards and not placement.accelerator:
        progress.note(f"--cards is not used: {image.reference} computes on the CPU.")
    own_model = (smoke.card_model if placement.accelerator else "") or smoke.model
    model = fetch_model(options.model or own_model, progress)
    operators = () if placement.falls_back or serve.portable else smoke.operators
    return SmokePlan(
        image.id,
        model,
        options,
        serve.args,
        smoke.args,
        placement,
        manifest.runtime_patches,
        smoke.logs,
        operators,
    )


def _unproved(image: Image, manifest: Manifest) -> ImageEvidence:
    return ImageEvidence(
        device=manifest.device,
        image=image.reference,
        id=image.id,
        rehearsal=manifest.rehearsal,
        simulated=simulated(manifest),
        size=image.size,
        platform=image.platform,
        host=Machine().describe(),
        base_digest=image.labels.get("org.opencontainers.image.base.digest", ""),
        lock=image.labels.get("io.vllm-kiln.lock", ""),
        commit=image.labels.get("org.opencontainers.image.revision", ""),
        hotfix_of=image.labels.get("io.vllm-kiln.hotfix-of", ""),
        **manifest.release_facts,
    )


def _with_settings(evidence: ImageEvidence, plan: SmokePlan) -> ImageEvidence:
    update = {
        "model": plan.model.name,
        "model_revision": plan.model.revision,
        "serve_flags": redact_arguments([*plan.image_arguments, *plan.arguments]),
        "limited_by": plan.placement.limited_by,
        "accelerator": plan.placement.accelerator,
    }
    return evidence.model_copy(update=update)


def _unsmoked(evidence: ImageEvidence, reason: str) -> ImageEvidence:
    checks = [*evidence.checks, *(skipped(name, reason) for name in CHECKS)]
    return evidence.model_copy(update={"checks": checks, "limited_by": reason, "accelerator": None})


def _stored_path(evidence: ImageEvidence, options: SmokeOptions | None) -> Path:
    settings = evidence.model_dump(
        include={"id", "model", "model_revision", "serve_flags", "host", "accelerator", "limited_by"}
    )
    # In a checkout the checks change while the version stays.
    sources = sorted([*(paths.PACKAGE / "smoke").glob("*.py"), *paths.IN_IMAGE_SCRIPTS.glob("*.py")])
    tool = [__version__, *map(file_sha256, sources)]
    key = value_sha256([settings, float(options.timeout) if options else None, tool])
    return paths.cache_folder("evidence") / f"{key}.json"


def _audited(client: docker.DockerClient, evidence: ImageEvidence, progress: Progress) -> ImageEvidence:
    log = StepLog(_log_folder(evidence), "audit", progress)
    with suppress(_StepFailedError), progress.step("Audit the image", "audit"):
        output = run_to_end(
            client, Launch(evidence.id, "audit", _AUDIT, "python", OFFLINE), Deadline(_AUDIT_SECONDS)
        )
        log.write(output.stdout + output.stderr)
        checks = []
        with suppress(ValidationError):
            checks = _AuditOutput.model_validate(printed_json(output)).checks
        if not failures(checks) and (output.exit_code != 0 or level_of(checks, []) == "none"):
            checks.insert(0, failed("audit", f"the audit gave no verdict: {last_words(output)}"))
        spec = json.loads(read_image_file(client, evidence.id, DEVICE_FILE) or b"")["spec"]
        checks.append(check_settings(spec, client.api.inspect_image(evidence.id)["Config"] or {}))
        if failures(checks):
            raise _StepFailedError
    command = shlex.join(["docker", "run", "--rm", "--entrypoint", "python", evidence.image, *_AUDIT])
    diagnosis = Diagnosis(stage="audit", log=log.path, command=command)
    return evidence.model_copy(
        update={"checks": checks, "evidence": level_of(checks, []), "diagnosis": diagnosis}
    )


def _smoked(
    client: docker.DockerClient,
    evidence: ImageEvidence,
    manifest: Manifest,
    plan: SmokePlan,
    progress: Progress,
) -> ImageEvidence:
    log = StepLog(_log_folder(evidence), "smoke", progress)
    with suppress(_StepFailedError), progress.step(f"Smoke-test with {plan.model.name}", "smoke"):
        findings = run_smoke(client, plan, log, progress)
        if failures(findings.checks):
            raise _StepFailedError
    if plan.placement.falls_back and (excuse := why_not_portable(manifest, findings.checks, log.text())):
        progress.note(f"Stopping at `static` evidence. {excuse} Log: {log.path}")
        return _unsmoked(evidence, f"{excuse} {plan.placement.limited_by}")
    update = {
        "checks": [*evidence.checks, *findings.checks],
        "evidence": level_of(evidence.checks, findings.checks, plan.placement.level),
        "patches_run": applied_patches(findings.processes),
        "answer": findings.answer,
        "platform_class": next((p.platform or "" for p in findings.processes if "worker" in p.roles), ""),
        "dtype": findings.config.dtype or "",
        "tensor_parallel_size": findings.config.tensor_parallel_size,
        "diagnosis": Diagnosis(
            stage="smoke", log=log.path, command=_smoke_command(evidence.image, plan.options)
        ),
    }
    return evidence.model_copy(update=update)


def _smoke_command(reference: str, options: SmokeOptions) -> str:
    words = ["smoke", "--image", reference, "--keep"]
    if options.model:
        words += ["--model", options.model]
    if options.cards:
        words += ["--cards", ",".join(map(str, options.cards))]
    if options.timeout != SmokeOptions.timeout:
        words += ["--timeout", f"{options.timeout:g}"]
    if options.vllm_arguments:
        words += ["--", *redact_arguments(list(options.vllm_arguments))]
    return f"{_command()} {shlex.join(words)}"


def _log_folder(evidence: ImageEvidence) -> str:
    """The device's name comes from the image, so it is not trusted as a path."""
    return Path(evidence.device).name.lstrip(".") or "image"


def _command() -> str:
    return os.environ.get("KILN_COMMAND", "vllm-kiln")
