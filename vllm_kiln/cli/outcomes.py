"""What the verbs that handle evidence share: options, verdict, summaries and report."""

from __future__ import annotations

import argparse
import os
import shlex
from collections import Counter
from collections.abc import Mapping

from vllm_kiln.cli.main import print_error, program_name
from vllm_kiln.cli.terminal import duration, printable
from vllm_kiln.errors import SmokeError, UsageError
from vllm_kiln.evidence import Accelerator, ImageEvidence, Report, describe_waivers, write_report
from vllm_kiln.proving import failure
from vllm_kiln.sizes import describe_layers
from vllm_kiln.smoke.options import SmokeOptions

_MEANINGS = {
    "none": "a check failed or did not run",
    "static": "the audit passed; nothing was served",
    "cpu": "this image served correct answers over HTTP, computing on the CPU",
    "device": "this image served correct answers over HTTP on its accelerator",
}


def check_report_path(arguments: argparse.Namespace) -> None:
    if arguments.report and arguments.report.is_dir():
        raise UsageError(f"--report {arguments.report} is a folder.", "Give the name of a file.")


def smoke_options(arguments: argparse.Namespace, *, reuse: bool) -> SmokeOptions:
    check_report_path(arguments)
    return SmokeOptions(
        arguments.model, arguments.timeout, arguments.keep, arguments.vllm_arguments, reuse, arguments.cards
    )


def conclude(evidence: ImageEvidence, arguments: argparse.Namespace, timings: Mapping[str, float]) -> int:
    """Print the summary and any failure, and return the exit code."""
    print(_summary(evidence, arguments, timings), flush=True)
    error = failure(evidence)
    if not error and arguments.require and not evidence.reaches(arguments.require):
        error = SmokeError(
            f"{evidence.image} reached `{evidence.evidence}` evidence, but `{arguments.require}` is required.",
            evidence.limited_by
            or "`cpu` needs the smoke test. `device` needs an accelerator's image, tested on a machine with that card.",
        )
    return print_error(error) if error else 0


def save_report(arguments: argparse.Namespace, images: list[ImageEvidence]) -> None:
    if arguments.report:
        write_report(arguments.report, Report(images=images))


def published_summary(title: str, evidence: ImageEvidence, more: Mapping[str, str]) -> str:
    rows = {
        "Image": f"{evidence.repository}@{evidence.digest}" if evidence.digest else evidence.image,
        "Tags": ", ".join(evidence.tags),
        "Evidence": f"{evidence.evidence}: {_MEANINGS[evidence.evidence]}",
        "Accepted": f"by a flag, in place of `{evidence.top_evidence}`" if evidence.accepted else "",
        "Waived": describe_waivers(evidence.waivers),
        "Card": _card(evidence.accelerator) if evidence.accelerator else "",
        "Tested": f"{evidence.time:%Y-%m-%d %H:%M} UTC" + f", with {evidence.model}" * bool(evidence.dtype),
    }
    return _block(f"{evidence.device} for {evidence.platform}: {title}", {**rows, **more})


def _block(title: str, rows: Mapping[str, str]) -> str:
    lines = [f"  {name:<9} {' '.join(printable(value).split())}" for name, value in rows.items() if value]
    return "\n".join(["", printable(title), *lines])


def _summary(evidence: ImageEvidence, arguments: argparse.Namespace, timings: Mapping[str, float]) -> str:
    counts = Counter(check.status for check in evidence.checks)
    rows = {
        "Image": evidence.image,
        "Size": f"{evidence.size / 1e9:.2f} GB",
        "Layers": describe_layers(evidence.layers),
        "Evidence": f"{evidence.evidence}: {_MEANINGS[evidence.evidence]}",
        "No higher": evidence.limited_by if evidence.evidence != "none" else "",
        "Card": _card(evidence.accelerator) if evidence.accelerator else "",
        "Simulated": "; ".join(evidence.simulated),
        "Patches": f"{', '.join(evidence.patches_run)} ran" if evidence.patches_run else "",
        "Checks": ", ".join(f"{count} {status}" for status, count in counts.items())
        + (f" (reused from {evidence.time:%Y-%m-%d %H:%M} UTC)" if evidence.reused else ""),
        "Model": f"{evidence.model} in {evidence.dtype}" if evidence.dtype else evidence.model,
        "Asked": evidence.answer.prompt if evidence.answer else "",
        "Answer": evidence.answer.text if evidence.answer else "",
        "Time": ", ".join(f"{phase} {duration(seconds)}" for phase, seconds in timings.items())
        or "nothing to do",
        "Waived": describe_waivers(evidence.waivers),
        "Held": evidence.held and f"It is not tagged `latest`, and cannot be published. {evidence.held}",
        "Serve it": ""
        if evidence.evidence == "none" or evidence.held
        else _serve_command(evidence, arguments),
    }
    return _block(evidence.device + " (rehearsal: not the vendor's stack)" * evidence.rehearsal, rows)


def _card(card: Accelerator) -> str:
    if not card.cards:
        return card.name
    return f"{card.name}, card {','.join(map(str, card.cards))}, driver {card.driver}"


def _serve_command(evidence: ImageEvidence, arguments: argparse.Namespace) -> str:
    model = arguments.model
    if evidence.accelerator or (
        evidence.limited_by and not evidence.rehearsal
    ):  # It may need a card's wiring.
        words = [word for folder in arguments.images for word in ("--images", str(folder))]
        words += ["--device", evidence.device, "--image", evidence.image]
        return f"{program_name()} serve {shlex.join([*words, '--model', model or evidence.model or 'MODEL'])}"
    mounts, name = [], evidence.model or "MODEL"
    if model and os.path.isdir(os.path.expanduser(model)):
        mounts, name = ["-v", f"{os.path.abspath(os.path.expanduser(model))}:/model:ro"], "/model"
    elif name.startswith("modelscope://"):
        mounts, name = ["-v", "MODEL_FOLDER:/model:ro"], "/model"
    return shlex.join(["docker", "run", "--rm", "-p", "127.0.0.1:8000:8000", *mounts, evidence.image, name])
