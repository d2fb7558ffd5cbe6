"""A comparison of two images, as text for a reader."""

from vllm_kiln.evidence.comparisons import Comparison, Finding, Measurement, describe_comparison

_ORDER = ("worse", "accepted", "noisy", "changed", "better", "same")
_LONGEST_VALUE = 200


def comparison_text(comparison: Comparison) -> str:
    lines = [describe_comparison(comparison)]
    if comparison.old is None:
        return lines[0]
    for name, side in (("Old", comparison.old), ("New", comparison.new)):
        lines.append(f"  {name:<9} {side.image} (id {side.short_id}, vLLM {side.vllm_version})")
    if comparison.model:
        lines.append(f"  {'Model':<9} {comparison.model}, on {comparison.accelerator or 'the CPU'}")
    if comparison.answers:
        same = sum(pair.is_same for pair in comparison.answers)
        lines.append(f"  {'Answers':<9} {same} of {len(comparison.answers)} are the same")
    if comparison.measurements:
        lines += ["", *_table(comparison.measurements)]
    measured = {measurement.name for measurement in comparison.measurements}
    others = [finding for finding in comparison.findings if finding.name not in measured]
    for finding in sorted(others, key=lambda finding: _ORDER.index(finding.status)):
        lines += ["", *_finding(finding)]
    lines += [f"\n  {'skipped':<9} {sentence}" for sentence in comparison.skipped]
    return "\n".join(lines)


def _table(measurements: list[Measurement]) -> list[str]:
    rows = [("", "FIGURE", "OLD", "NEW", "CHANGE", "LIMIT")]
    for entry in measurements:
        old, new = entry.usual_amounts
        rows.append((entry.outcome, entry.name, old, new, f"{entry.change:+.0%}", f"{entry.limit:+.0%}"))
    widths = [max(9, *map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + " ".join(map(str.ljust, row, [width + 1 for width in widths])).rstrip() for row in rows]


def _finding(finding: Finding) -> list[str]:
    lines = [f"  {finding.status:<9} {finding.full_name}: {finding.detail}".rstrip(": ")]
    for name, value in (("old", finding.old), ("new", finding.new)):
        if isinstance(value, str) and value not in ("", finding.name):
            lines.append(f"{'':<12}{name}: {' '.join(value.split())[:_LONGEST_VALUE]}")
    return lines
