"""The evidence as a Markdown table, for the page of a CI job."""

import re
from collections.abc import Sequence

from vllm_kiln._util.masking import redact
from vllm_kiln.evidence.comparisons import describe_comparison
from vllm_kiln.evidence.records import Evidence, describe_checks, describe_waivers, failures

_COLUMNS = ("Device", "Platform", "Evidence", "Checks", "Model", "Answer", "Card", "Image")


def evidence_table(images: Sequence[Evidence]) -> str:
    rows = [list(_COLUMNS), ["---"] * len(_COLUMNS)]
    for image in images:
        rows.append([_escaped(cell) for cell in _cells(image)])
    table = [f"| {' | '.join(row)} |" for row in rows]
    notes = [f"- {_escaped(note)}" for note in _notes(images)]
    return "\n".join(["", *table, "", *notes, ""])


def _notes(images: Sequence[Evidence]) -> list[str]:
    """Failures come first."""
    notes = []
    left_undone = []
    for image in images:
        notes += [f"{image.device}, {check.name}: {check.detail}" for check in failures(image.checks)]
        left_undone += [f"{image.device}, left undone: {text}" for text in image.left]
    notes += [f"{image.device} is blocked: {image.held}" for image in images if image.held]
    notes += [
        f"{image.device}, waived: {describe_waivers(image.waivers)}" for image in images if image.waivers
    ]
    for image in images:
        notes += [f"{image.device}, comparison: {describe_comparison(entry)}" for entry in image.comparisons]
    notes += [f"{image.device}, scan: {image.scan}" for image in images if image.scan]
    return [*notes, *dict.fromkeys(left_undone)]


def _cells(image: Evidence) -> list[str]:
    card = image.accelerator
    return [
        f"{image.device} (rehearsal)" if image.rehearsal else image.device,
        f"{image.platform} (emulated)" if image.emulated else image.platform,
        f"{image.evidence} (accepted in place of {image.top_evidence})" if image.accepted else image.evidence,
        describe_checks(image.checks),
        image.model,
        image.answer.text if image.answer else "",
        f"{card.name}, driver {card.driver}" if card else "",
        f"{image.repository}@{image.digest} {' '.join(image.tags)}" if image.digest else image.image,
    ]


def _escaped(value: str) -> str:
    """A model's answer is anybody's text, so nothing in it may become markup."""
    return re.sub(r"[\\`*_{}\[\]<>#|~&$!]", lambda mark: f"\\{mark[0]}", " ".join(redact(value).split()))
