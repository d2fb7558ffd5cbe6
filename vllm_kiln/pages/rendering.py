"""Turn the results of a run into one HTML file that has no script and loads nothing."""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from vllm_kiln._util.masking import redact, redact_arguments
from vllm_kiln._util.version import __version__
from vllm_kiln.evidence.comparisons import AnswerPair, Comparison, Finding
from vllm_kiln.evidence.records import Check, describe_checks, megabytes, now
from vllm_kiln.evidence.scans import by_origin
from vllm_kiln.pages import verdicts
from vllm_kiln.pages.plots import Plots

# Control characters, halves of a character, and the marks that make a browser show text in another order.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_OUTCOMES = ("worse", "noisy", "changed", "better", "same")
_STATUSES = ("failed", "skipped", "passed")


def render(results: verdicts.Results, plots_of: Callable[[Comparison], Plots]) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        finalize=_shown,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        by_origin=by_origin,
        describe_checks=describe_checks,
        failed_first=_failed_first,
        figure=_figure,
        flags=lambda words: shlex.join(redact_arguments(list(words))),
        megabytes=megabytes,
        split_at_difference=_split_at_difference,
        worst_first=_worst_first,
    )
    environment.globals.update(plots_of=plots_of, verdict_of_image=verdicts.of_image)
    template = environment.get_template("page.html.j2")
    return template.render(results=results, verdict=verdicts.of_run(results), version=__version__, now=now())


def _shown(value: object) -> object:
    """Every value passes through here before Jinja escapes it, so no template can forget to mask one."""
    if isinstance(value, Markup):
        return value
    return _UNPRINTABLE.sub("\ufffd", redact(str(value).replace("\r\n", "\n")))


def _figure(value: float | str | None, unit: str = "") -> str:
    if value is None:
        return "none"
    if isinstance(value, str):
        return value
    if unit == "s" and abs(value) < 1:
        return _figure(value * 1000, "ms")
    number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{number} {unit}".strip()


def _split_at_difference(pair: AnswerPair) -> tuple[str, str, str]:
    """The start that both answers share, and the rest of each. A secret is masked before it can be cut in two."""
    old = redact(pair.old)
    new = redact(pair.new)
    shared = os.path.commonprefix([old, new])  # noqa: RUF071 (These are texts, and no paths.)
    return shared, old.removeprefix(shared), new.removeprefix(shared)


def _worst_first(findings: Sequence[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (not finding.blocks, _OUTCOMES.index(finding.outcome)))


def _failed_first(checks: Sequence[Check]) -> list[Check]:
    return sorted(checks, key=lambda check: _STATUSES.index(check.status))
