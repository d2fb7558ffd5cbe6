"""The evidence as a Markdown table, for the page of a CI job."""

import re
from collections.abc import Sequence

from vllm_kiln._util.masking import redact
from vllm_kiln.evidence.records import Evidence, describe_checks, describe_waivers, failures

_COLUMNS = ("Device", "Platform", "Evidence", "Checks", "Model", "Answer", "Card", "Image")


def evidence_table(images: Sequence[Evidence]) -> str:
    rows = [_COLUMNS, ["---"] * len(_COLUMNS), *(map(_escaped, _cells(image)) for image in images)]
    notes = [f"{i.device}, {check.name}: {check.detail}" for i in images for check in failures(i.checks)]
    notes += [f"{i.device} is held: {i.held}" for i in images if i.held]
    notes += [f"{i.device}, waived: {describe_waivers(i.waivers)}" for i in images if i.waivers]
    notes += [f"{i.device}, scan: {i.scan}" for i in images if i.scan]
    notes += dict.fromkeys(f"{i.device}, left undone: {it}" for i in images for it in i.left)
    table = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join(["", *table, "", *(f"- {_escaped(note)}" for note in notes), ""])


def _cells(image: Evidence) -> list[str]:
    card = image.accelerator
    return [
        image.device + " (rehearsal)" * image.rehearsal,
        image.platform + " (emulated)" * image.emulated,
        image.evidence + f" (accepted in place of {image.top_evidence})" * image.accepted,
        describe_checks(image.checks),
        image.model,
        image.answer.text if image.answer else "",
        f"{card.name}, driver {card.driver}" if card else "",
        f"{image.repository}@{image.digest} {' '.join(image.tags)}" if image.digest else image.image,
    ]


def _escaped(value: str) -> str:
    """A model's answer is anybody's text, so nothing in it may become markup."""
    return re.sub(r"[\\`*_{}\[\]<>#|~&$!]", lambda mark: f"\\{mark[0]}", " ".join(redact(value).split()))
