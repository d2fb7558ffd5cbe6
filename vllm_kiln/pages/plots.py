"""Draw a comparison's figures as SVG. No plot contains a user's text: the page puts the names beside it."""

from __future__ import annotations

import io
from dataclasses import dataclass, replace
from statistics import median
from typing import TYPE_CHECKING

from vllm_kiln.evidence.comparisons import Comparison, Measurement
from vllm_kiln.site.site import Site

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_OLD = "#64748b"
_NEW = "#2563eb"
_DIFFERENT = "#c2410c"
_INCHES = (4.4, 1.55)
_MOST_POINTS = 1500
_STYLE = {
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "font.size": 9,
    "text.parse_math": False,
    "axes.edgecolor": "#cbd5e1",
    "axes.labelcolor": "#475569",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8edf3",
    "xtick.color": "#475569",
    "ytick.color": "#475569",
    "ytick.major.size": 0,
}


@dataclass(frozen=True)
class Plots:
    measurements: list[str]
    differences_by_position: str = ""
    differences_by_answer: str = ""


def plots_of(comparison: Comparison, site: Site) -> Plots:
    """matplotlib takes its folders only from the variables of its process, so it runs in a child."""
    has_differences = any(pair.differences for pair in comparison.answers)
    if not has_differences and not comparison.measurements:
        return Plots([])
    folder = str(site.cache.folder("matplotlib"))
    variables = {
        "MPLCONFIGDIR": folder,
        "XDG_CACHE_HOME": folder,  # For fontconfig, which matplotlib may start.
        "MPL_IGNORE_SYSTEM_FONTS": "1",
        "MPLBACKEND": "svg",
        "OPENBLAS_NUM_THREADS": "1",
    }
    return replace(site, environment={**site.environment, **variables}).call_in_child(_draw, comparison)


def _draw(_: Site, comparison: Comparison) -> Plots:
    import matplotlib.style

    matplotlib.style.use(["default", _STYLE])  # The default undoes a matplotlibrc in the current folder.
    measurements = list(map(_samples, comparison.measurements))
    if not any(pair.differences for pair in comparison.answers):
        return Plots(measurements)
    return Plots(measurements, _differences_by_position(comparison), _differences_by_answer(comparison))


def _samples(measurement: Measurement) -> str:
    rows = {"new": measurement.new, "old, again": measurement.old_again, "old": measurement.old}
    rows = {name: samples for name, samples in rows.items() if samples}
    axes = _new_axes(_INCHES)
    for height, (name, samples) in enumerate(rows.items()):
        colour = _NEW if name == "new" else _OLD
        shown = samples[:: 1 + len(samples) * len(rows) // _MOST_POINTS]
        heights = [height + ((number + 2) % 5 - 2) * 0.07 for number in range(len(shown))]
        axes.plot(shown, heights, "o", color=colour, alpha=0.45, markersize=4.5, markeredgewidth=0)
        axes.vlines(median(samples), height - 0.34, height + 0.34, color=colour, linewidth=2)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_ylim(-0.6, len(rows) - 0.4)
    axes.update_datalim([(0, 0)])  # From zero, so that a small change looks small.
    axes.autoscale_view(scaley=False)
    axes.set_xlim(left=0)
    axes.set_xlabel("seconds" if measurement.unit == "s" else measurement.unit)
    axes.locator_params(axis="x", nbins=6)
    axes.grid(axis="x")
    return _svg(axes)


def _differences_by_position(comparison: Comparison) -> str:
    axes = _new_axes((4.4, 2.5))
    points = [point for pair in comparison.answers for point in enumerate(pair.differences, 1)]
    largest_first = sorted(points, key=lambda point: -abs(point[1]))
    positions, differences = zip(*largest_first[:_MOST_POINTS], strict=True)
    axes.axhline(0, color=_OLD, linewidth=0.8)
    axes.plot(positions, differences, "o", color=_NEW, alpha=0.4, markersize=3.5, markeredgewidth=0)
    axes.set_xlabel("position of the token")
    axes.set_ylabel("new minus old")
    axes.locator_params(axis="x", integer=True)
    axes.grid(axis="y")
    return _svg(axes)


def _differences_by_answer(comparison: Comparison) -> str:
    axes = _new_axes((4.4, 2.5))
    scored = [(number, pair) for number, pair in enumerate(comparison.answers, 1) if pair.differences]
    for is_same, colour in ((True, _NEW), (False, _DIFFERENT)):
        chosen = [(number, pair.differences) for number, pair in scored if pair.is_same == is_same]
        means = [sum(map(abs, differences)) / len(differences) for _, differences in chosen]
        axes.plot([number for number, _ in chosen], means, "o", color=colour, markersize=5, clip_on=False)
    if comparison.logprob_limit is not None:
        axes.axhline(comparison.logprob_limit, color=_OLD, linestyle="--", linewidth=1)
    axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
    axes.set_xlabel("number of the answer")
    axes.set_ylabel("mean difference")
    axes.locator_params(axis="x", integer=True)
    axes.grid(axis="y")
    return _svg(axes)


def _new_axes(inches: tuple[float, float]) -> Axes:
    from matplotlib.figure import Figure

    return Figure(figsize=inches, layout="constrained").add_subplot()


def _svg(axes: Axes) -> str:
    """Without the XML header and the metadata, which name outside URLs."""
    figure = axes.get_figure(root=True)
    assert figure is not None
    text = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", transparent=True, metadata=no_metadata)
    document = text.getvalue()
    return document[document.index("<svg") :]
