"""Audit an image, smoke-test it, and keep the evidence."""

from __future__ import annotations

import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Literal

import docker
from pydantic import ValidationError

from vllm_kiln import __version__, paths
from vllm_kiln.downloads.models import Model, fetch_model
from vllm_kiln.engine.client import Image
from vllm_kiln.engine.containers import Deadline, Launch, read_image_file, run_to_end
from vllm_kiln.errors import BuildError, KilnError, SmokeError, UsageError, last_lines
from vllm_kiln.evidence import (
    Check,
    Diagnosis,
    ImageEvidence,
    Record,
    failed,
    failures,
    first_problem,
    level_of,
    skipped,
)
from vllm_kiln.files import file_sha256, value_sha256, write_atomically
from vllm_kiln.progress import Progress, StepLog
from vllm_kiln.redaction import redact_arguments
from vllm_kiln.smoke.host import this_host
from vllm_kiln.smoke.options import SmokeOptions
from vllm_kiln.smoke.remedies import remedies_for
from vllm_kiln.smoke.run import CHECKS, OFFLINE, SmokePlan, run_smoke
from vllm_kiln.smoke.server import last_words, printed_json

DEVICE_FILE = "/opt/kiln/device.json"
_AUDIT = ("-m", "vllm_kiln_plugin.audit")
_AUDIT_SECONDS = 900


class _Serve(Record):
    args: tuple[str, ...] = ()
    platform_class: str = ""


class _Smoke(Record):
    model: str
    args: tuple[str, ...] = ()


class _Spec(Record):
    """Only the keys that proving reads, so that images from other releases of the tool can be tested."""

    serve: _Serve
    smoke: _Smoke


class _DeviceFile(Record):
    format: Literal[1]
    device: str
    rehearsal: bool = False
    runtime_patches: tuple[str, ...] = ()
    spec: _Spec


class _AuditOutput(Record):
    format: Literal[1]
    checks: list[Check]


class _StepFailedError(Exception):
    """Shows a step as failed, though its failed checks are returned and not raised."""


def prove(
    client: docker.DockerClient, image: Image, options: SmokeOptions | None, progress: Progress
) -> ImageEvidence:
    """Audit the image and, given `options`, smoke-test it. Failed checks are in the result."""
    device = _device_file(client, image)
    evidence = _unproved(image, device)
    plan = None
    if options:
        serve, smoke = device.spec.serve, device.spec.smoke
        model = fetch_model(options.model or smoke.model, progress)
        plan = SmokePlan(
            image.id, model, options, serve.args, smoke.args, serve.platform_class, device.runtime_patches
        )
        evidence = _with_settings(evidence, model, [*serve.args, *plan.arguments])
    stored = _stored_path(evidence, options)
    if options is None or (options.reuse and not options.keep):
        with suppress(OSError, ValidationError):
            earlier = ImageEvidence.model_validate_json(stored.read_bytes())
            return earlier.model_copy(update={"image": image.reference, "reused": True})

    evidence = _audited(client, evidence, progress)
    if plan and not failures(evidence.checks):
        evidence = _smoked(client, evidence, plan, progress)
    else:
        reason = "the audit failed" if plan else "--no-smoke was given"
        checks = [*evidence.checks, *(skipped(name, reason) for name in CHECKS)]
        evidence = evidence.model_copy(update={"checks": checks})
    timings = {phase: round(seconds, 1) for phase, seconds in progress.timings.items()}
    evidence = evidence.model_copy(update={"timings": timings})
    if evidence.evidence == "none":
        stored.unlink(missing_ok=True)  # An earlier pass no longer stands.
    else:
        write_atomically(stored, evidence.model_dump_json())
    return evidence


def failure(evidence: ImageEvidence) -> KilnError | None:
    """The error that explains the failed checks, if there are any."""
    listed = "\n".join(f"  {check.name}: {check.detail}" for check in failures(evidence.checks))
    if not listed:
        return None
    subject, diagnosis = evidence.image or evidence.device, evidence.diagnosis
    if diagnosis is None:
        in_smoke = all(check.name in CHECKS for check in failures(evidence.checks))
        return (SmokeError if in_smoke else BuildError)(f"{subject} failed these checks:\n{listed}")
    log = diagnosis.log.read_text(encoding="utf-8") if diagnosis.log.exists() else ""
    kind, stage = (BuildError, "audit") if diagnosis.stage == "audit" else (SmokeError, "smoke test")
    problem = f"{subject} failed the {stage}:\n{listed}"
    # An audit that ran says everything in its checks.
    if log.strip() and (kind is SmokeError or evidence.checks[0].name == "audit"):
        problem += f"\nThe log ends:\n{last_lines(log)}"
    advice = [*remedies_for(f"{listed}\n{log}"), f"Log: {diagnosis.log}", f"Reproduce: {diagnosis.command}"]
    return kind(problem, "\n".join(advice))


def _device_file(client: docker.DockerClient, image: Image) -> _DeviceFile:
    cached = paths.cache_folder("evidence") / f"{image.id.removeprefix('sha256:')}.device.json"
    with suppress(OSError, ValidationError):
        return _DeviceFile.model_validate_json(cached.read_bytes())
    content = read_image_file(client, image.id, DEVICE_FILE)
    if content is None:
        problem = f"{image.reference} was not built by vllm-kiln: it has no {DEVICE_FILE}."
        raise UsageError(problem, f"Build an image with `{_command()} build --device cpu`.")
    try:
        device = _DeviceFile.model_validate_json(content)
    except ValidationError as error:
        problem = f"{DEVICE_FILE} in {image.reference} cannot be used: {first_problem(error)}."
        raise UsageError(
            problem, "Use the version of vllm-kiln that built the image, or rebuild it."
        ) from None
    write_atomically(cached, content.decode())
    return device


def _unproved(image: Image, device: _DeviceFile) -> ImageEvidence:
    return ImageEvidence(
        device=device.device,
        image=image.reference,
        id=image.id,
        rehearsal=device.rehearsal,
        size=image.size,
        platform=image.platform,
        host=this_host(),
        base_digest=image.labels.get("org.opencontainers.image.base.digest", ""),
        lock=image.labels.get("io.vllm-kiln.lock", ""),
        commit=image.labels.get("org.opencontainers.image.revision", ""),
    )


def _with_settings(evidence: ImageEvidence, model: Model, flags: list[str]) -> ImageEvidence:
    update = {"model": model.name, "model_revision": model.revision, "serve_flags": redact_arguments(flags)}
    return evidence.model_copy(update=update)


def _stored_path(evidence: ImageEvidence, options: SmokeOptions | None) -> Path:
    settings = evidence.model_dump(include={"id", "model", "model_revision", "serve_flags", "host"})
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
        if failures(checks):
            raise _StepFailedError
    command = shlex.join(["docker", "run", "--rm", "--entrypoint", "python", evidence.image, *_AUDIT])
    diagnosis = Diagnosis(stage="audit", log=log.path, command=command)
    return evidence.model_copy(
        update={"checks": checks, "evidence": level_of(checks, []), "diagnosis": diagnosis}
    )


def _smoked(
    client: docker.DockerClient, evidence: ImageEvidence, plan: SmokePlan, progress: Progress
) -> ImageEvidence:
    log = StepLog(_log_folder(evidence), "smoke", progress)
    with suppress(_StepFailedError), progress.step(f"Smoke-test with {plan.model.name}", "smoke"):
        findings = run_smoke(client, plan, log, progress)
        if failures(findings.checks):
            raise _StepFailedError
    update = {
        "checks": [*evidence.checks, *findings.checks],
        "evidence": level_of(evidence.checks, findings.checks),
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
