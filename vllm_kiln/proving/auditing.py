"""Run the audit in an image, and turn its output into evidence."""

import json
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from vllm_kiln._util.files import value_sha256, write_atomically
from vllm_kiln._util.tables import Record
from vllm_kiln.building.manifest import DEVICE_FILE
from vllm_kiln.devices.variables import could_give
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.containers import Output, run_to_end
from vllm_kiln.engine.launch import Launch
from vllm_kiln.errors import BuildError
from vllm_kiln.evidence.records import Check, Evidence, failed, failures, level_of, passed, skipped
from vllm_kiln.oci.store import LayerStore
from vllm_kiln.proving.explaining import Proof, explanation
from vllm_kiln.proving.injecting import Injection
from vllm_kiln.proving.layer_changes import changes_between
from vllm_kiln.proving.patched_files import read_build_record
from vllm_kiln.proving.setup import OFFLINE

_AUDIT = ("-m", "vllm_kiln_plugin.audit")
_AUDIT_SECONDS = 900
_READINGS_VARIABLE = "KILN_AUDIT_READINGS"
_READINGS_FILE = "/kiln-audit-readings.json"
_LIBRARIES = "run-time"
_ADD_LIBRARY = (
    "Install that library in the image. If a script or the host's driver supplies it, set base.env_scripts or "
    "hardware.driver_libraries in a device, and give that with --device."
)
_ENTRYPOINT = ["python", "-m", "vllm_kiln_plugin.entrypoint"]


class _AuditOutput(Record):
    format: Literal[1]
    checks: list[Check]
    readings: str = ""
    """What it read from files. Only the audit understands this text, and earlier releases print none."""


class _LastAudit(Record):
    layers: tuple[str, ...]
    readings: str


def audit_own_image(engine: Engine, image: Image, evidence: Evidence, *, reuse: bool) -> Proof:
    """With `reuse`, the audit does not read again the files that are as in the device's last audited image."""
    log = engine.site.cache.new_log(evidence.device, "audit")
    last_audit = _last_audit_path(engine, image, evidence.device)
    with engine.site.progress.step("Audit the image", "audit") as step:
        earlier = _earlier_readings(engine, image, last_audit) if reuse else {}
        output = _run_audit(engine, image, earlier)
        printed = _parse(output) or _AuditOutput(format=1, checks=[])
        log.write(output.stdout.replace(printed.readings, "") + output.stderr)
        checks = list(printed.checks)
        crashed = not failures(checks) and (output.exit_code != 0 or level_of(checks, []) == "none")
        if crashed:
            checks.insert(0, failed("audit", f"the audit gave no verdict: {output.last_words()}"))
        else:
            this_audit = _LastAudit(layers=image.layers, readings=printed.readings)
            write_atomically(last_audit, this_audit.model_dump_json())
        spec = json.loads(read_build_record(engine, image, DEVICE_FILE) or b"")["spec"]
        checks.append(check_settings(spec, image.config))
        step.failed = bool(failures(checks))
    evidence = evidence.but(checks=checks, evidence=level_of(checks, []))
    if not step.failed:
        return Proof(evidence)
    command = shlex.join([engine.command, "run", "--rm", "--entrypoint", "python", evidence.image, *_AUDIT])
    # An audit that ran says everything in its checks.
    return Proof(evidence, BuildError(*explanation(evidence, "audit", log, command, shows_log=crashed)))


def _last_audit_path(engine: Engine, image: Image, device: str) -> Path:
    # A volume may cover the files of the layers.
    key = value_sha256([device, image.platform, sorted(image.config.get("Volumes") or ())])
    return engine.site.cache.folder("evidence") / f"{key}.audit.json"


def _earlier_readings(engine: Engine, image: Image, last_audit: Path) -> dict[str, Any]:
    """The arguments of the audit's `Readings`. With none, it reads every file."""
    try:
        last = _LastAudit.model_validate_json(last_audit.read_bytes())
    except (OSError, ValidationError):
        return {}
    changes = changes_between(LayerStore(engine.site.cache), last.layers, image.layers)
    if changes is None:
        return {}
    return {"earlier": last.readings, "folders": sorted(changes.folders), "trees": sorted(changes.trees)}


def _run_audit(engine: Engine, image: Image, earlier: Mapping[str, Any]) -> Output:
    launch = Launch(image.id, "audit", _AUDIT, "python", {**OFFLINE, _READINGS_VARIABLE: _READINGS_FILE})
    with engine.site.cache.scratch() as folder:
        file = folder / "readings.json"
        file.write_text(json.dumps(earlier))
        file.chmod(0o644)  # The audit runs as the image's user.
        return run_to_end(engine, replace(launch, mounts={_READINGS_FILE: file}), _AUDIT_SECONDS)


def _parse(output: Output) -> _AuditOutput | None:
    with suppress(ValidationError):
        return _AuditOutput.model_validate(output.printed_json())
    return None


def audit_foreign_image(engine: Engine, injection: Injection, evidence: Evidence) -> Proof:
    """Working images have clashes too, and nothing says which were meant. So they are shown, and not judged.

    A library that vLLM or torch lacks is judged, because the portable kernels would hide its absence.
    """
    with engine.site.progress.step("Audit the image", "audit"):
        launch = injection.added_to(Launch(evidence.id, "audit", _AUDIT, "python", OFFLINE))
        output = run_to_end(engine, launch, _AUDIT_SECONDS)
    printed = _parse(output)
    if printed is None:
        problem = f"the audit gave no verdict: {output.last_words()}"
        remedy = "The image's Python must be able to import `packaging`."
        error = BuildError(f"{evidence.image}: {problem}", remedy)
        return Proof(evidence.but(checks=[failed("audit", problem)]), error)

    checks = []
    findings = []
    for check in printed.checks:
        if check.status == "failed" and check.name != _LIBRARIES:
            checks.append(skipped(check.name, f"seen, and not judged: {check.detail}"))
            findings.append(f"{check.name}: {check.detail}")
        else:
            checks.append(check)
    checks.append(skipped("settings", "vllm-kiln did not build the image, so nothing was declared"))
    evidence = evidence.but(checks=checks, findings=findings, evidence=level_of(checks, []))
    if not failures(checks):
        return Proof(evidence)
    problem = f"{evidence.image} failed the audit:\n  {_LIBRARIES}: {failures(checks)[0].detail}"
    return Proof(evidence, BuildError(problem, _ADD_LIBRARY))


def _is_as_declared(declared: str, found: str) -> bool:
    """The base image decides what a reference to one of its variables gives."""
    with suppress(ValueError):  # An earlier vllm-kiln stored each value as plain text.
        return declared == found or could_give(declared, found)
    return False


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
        if name not in found or not _is_as_declared(value, found[name])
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
