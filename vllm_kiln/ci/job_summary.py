"""The evidence as a Markdown table, for the page of a CI job."""

import re
from collections.abc import Sequence

from vllm_kiln._util.masking import redact
from vllm_kiln.evidence.records import Evidence, describe_checks, describe_waivers, failures

_COLUMNS = ("Device", "Platform", "Evidence", "Checks", "Model", "Answer", "Card", "Image")


def evidence_table(images: Sequence[Evidence]) -> str:
    rows = [" | ".join(_COLUMNS), " | ".join("---" for _ in _COLUMNS)]
    rows += [" | ".join(map(_text, _cells(image))) for image in images]
    failed = [
        f"- {_text(f'{i.device}, {check.name}: {check.detail}')}"
        for i in images
        for check in failures(i.checks)
    ]
    failed += [f"- {_text(f'{i.device} is held: {i.held}')}" for i in images if i.held]
    failed += [
        f"- {_text(f'{i.device}, waived: {describe_waivers(i.waivers)}')}" for i in images if i.waivers
    ]
    return "\n".join(["", *(f"| {row} |" for row in rows), "", *failed, ""])


def _cells(image: Evidence) -> list[str]:
    card = image.accelerator
    return [
        image.device + " (rehearsal)" * image.rehearsal,
        image.platform,
        image.evidence + f" (accepted in place of {image.top_evidence})" * image.accepted,
        describe_checks(image.checks),
        image.model,
        image.answer.text if image.answer else "",
        f"{card.name}, driver {card.driver}" if card else "",
        f"{image.repository}@{image.digest} {' '.join(image.tags)}" if image.digest else image.image,
    ]


def _text(value: str) -> str:
    """A model's answer is anybody's text, so nothing in it may become markup."""
    return re.sub(r"[\\`*_{}\[\]<>#|~&$!]", lambda mark: f"\\{mark[0]}", " ".join(redact(value).split()))
