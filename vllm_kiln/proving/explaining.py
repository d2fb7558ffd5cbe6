"""Say why an image failed, and what to try."""

from collections.abc import Sequence
from dataclasses import dataclass

from vllm_kiln._util.cache import Log
from vllm_kiln._util.masking import redact_arguments
from vllm_kiln.building.manifest import Manifest
from vllm_kiln.errors import KilnError, first_few, last_lines
from vllm_kiln.evidence.records import Evidence, failures
from vllm_kiln.host.remedies import remedies_for

_MOST_LISTED = 10


@dataclass(frozen=True)
class Proof:
    evidence: Evidence
    error: KilnError | None = None
    """It explains the failed checks. It names local paths, so it is never stored."""


def explanation(
    evidence: Evidence, stage: str, log: Log, command: str, remedies: Sequence[str] = (), *, shows_log: bool
) -> tuple[str, str]:
    """The problem and the remedy of an error. The end of the log is worth showing only if a program broke down."""
    listed = "\n".join(f"  {check.name}: {check.detail}" for check in failures(evidence.checks))
    problem = f"{evidence.image} failed the {stage}:\n{listed}"
    if shows_log and log.text().strip():
        problem += f"\nThe log ends:\n{last_lines(log.text())}"
    advice = [*remedies, *remedies_for(f"{listed}\n{log.text()}"), f"Log: {log.path}"]
    collected = log.path.with_suffix("")
    if collected.is_dir():
        advice.append(f"The container's own logs: {collected}")
    advice.append(f"Reproduce: {command}")
    distinct = dict.fromkeys(line for line in advice if line)
    return problem, "\n".join(distinct)


def device_changes(manifest: Manifest, skipped_patches: Sequence[str]) -> str:
    """How the image differs from a plain vLLM. These are the first suspects for a wrong answer."""
    spec = manifest.spec
    patches = [patch.id for patch in manifest.patches if patch.id not in skipped_patches]
    changes = {
        "patches": list(reversed(dict.fromkeys(patches))),  # The user's own are applied last.
        "packages": list(reversed(spec.python.packages)),
        "steps": [step.package or step.source or step.script for step in spec.steps],
        "setup scripts": list(spec.python.setup_scripts),
        "template": [spec.template] if spec.template else [],
        "files": list(spec.files),
        "variables": list(spec.env),
        "flags": [" ".join(redact_arguments(list(spec.serve.args)))] if spec.serve.args else [],
    }
    lines = [f"  {kind}: {first_few(names, _MOST_LISTED)}" for kind, names in changes.items() if names]
    return "\n".join([f"The device {manifest.device} changes these:", *lines]) if lines else ""
