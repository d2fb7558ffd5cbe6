"""Draw the manual's pictures. Usage: python -m scripts.draw_pictures [--comparison PAGE]"""

from __future__ import annotations

import argparse
import subprocess
import tempfile
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch

from scripts import figures

PICTURES = Path(__file__).resolve().parents[1] / "docs/pictures"
_INK = "#1f2933"
_GREY = "#52606d"
_BLUE = "#dbeafe"
_GREEN = "#d1fae5"
_YELLOW = "#fef3c7"
_RED = "#fee2e2"

Point = tuple[float, float]


def _canvas(width: float, height: float) -> tuple[Figure, Axes]:
    """Its coordinates are inches."""
    figure = Figure(figsize=(width, height))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(0, height))
    axes.set_axis_off()
    return figure, axes


def _box(axes: Axes, centre: Point, size: Point, colour: str) -> None:
    width, height = size
    corner = (centre[0] - width / 2, centre[1] - height / 2)
    style = "round,pad=0,rounding_size=0.06"
    axes.add_patch(FancyBboxPatch(corner, width, height, boxstyle=style, facecolor=colour, edgecolor=_GREY))


def _stage(axes: Axes, centre: Point, title: str, detail: str, colour: str) -> None:
    x, y = centre
    _box(axes, centre, (1.6, 0.95), colour)
    axes.text(x, y + 0.24, title, ha="center", va="center", size=11, weight="bold", color=_INK)
    axes.text(x, y - 0.15, detail, ha="center", va="center", size=8.5, color=_INK)


def _arrow(axes: Axes, start: Point, end: Point) -> None:
    axes.annotate("", end, start, arrowprops={"arrowstyle": "-|>", "color": _GREY, "linewidth": 1.4})


def _caption(axes: Axes, place: Point, text: str) -> None:
    axes.text(*place, text, ha="center", va="center", size=8.5, color=_GREY, backgroundcolor="white")


def life_of_an_image() -> Figure:
    figure, axes = _canvas(9.8, 3.5)
    top = 2.85
    bottom = 0.65
    stages = [
        ("Device", "the file that\nyou write", _YELLOW),
        ("Lock", "every package,\nby its hash", _BLUE),
        ("Image", "vLLM, your patches\nand the plugin", _BLUE),
        ("Audit", "files, packages\nand libraries", _BLUE),
        ("Smoke test", "a real model's\nanswers", _BLUE),
    ]
    for number, (title, detail, colour) in enumerate(stages):
        x = 0.9 + 2 * number
        _stage(axes, (x, top), title, detail, colour)
        if number:
            _arrow(axes, (x - 1.2, top), (x - 0.8, top))
    _stage(axes, (8.9, bottom), "Blocked", "it cannot be\npublished", _RED)
    _stage(axes, (5.9, bottom), "Candidate", "in the registry,\nwith its evidence", _BLUE)
    _stage(axes, (1.9, bottom), "Release", "a fixed tag, and\nthe aliases", _GREEN)
    _arrow(axes, (8.9, top - 0.48), (8.9, bottom + 0.48))
    _caption(axes, (8.9, 1.8), "it fails")
    _arrow(axes, (8.3, top - 0.48), (5.9, bottom + 0.48))
    _caption(axes, (7.2, 1.8), "it passes")
    _arrow(axes, (5.1, bottom), (2.7, bottom))
    _caption(
        axes, (3.9, bottom + 0.4), "it is tested on its hardware,\nand any comparison and\nscan have passed"
    )
    return figure


def layers() -> Figure:
    rows = [
        ("Operating system, or a vendor's base", "the lock or the base changes", _BLUE),
        ("Python and PyTorch", "the lock changes", _BLUE),
        ("vLLM's dependencies", "one of those packages changes", _BLUE),
        ("vLLM", "its version or its source changes", _BLUE),
        ("Your packages, files and model", "you change them", _YELLOW),
        ("Patches", "you edit a patch", _YELLOW),
        ("The plugin and its entrypoint", "the device or the tool changes", _GREEN),
    ]
    step = 0.48
    figure, axes = _canvas(7.2, step * (len(rows) + 1) + 0.1)
    for number, (title, cause, colour) in enumerate(rows):
        y = 0.32 + step * number
        _box(axes, (2, y), (3.8, step - 0.07), colour)
        axes.text(2, y, title, ha="center", va="center", size=11, color=_INK)
        axes.text(4.15, y, cause, va="center", size=10, color=_GREY)
    heading = 0.28 + step * len(rows)
    axes.text(2, heading, "Layers", ha="center", va="center", size=10, weight="bold", color=_INK)
    axes.text(4.15, heading, "They are built again when", va="center", size=10, weight="bold", color=_INK)
    return figure


def benchmark() -> Figure:
    measured = figures.paired()
    titles = list(dict.fromkeys(entry.title for entry in measured))
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.add_subplot()
    for engine, offset, colour in (("20.10", -0.2, "#2563eb"), ("28.5", 0.2, "#d97706")):
        entries = [entry for entry in measured if entry.engine == engine]
        places = [titles.index(entry.title) + offset for entry in entries]
        ratios = [entry.ratio for entry in entries]
        bars = axes.barh(places, ratios, height=0.38, color=colour, label=f"Docker {engine}")
        axes.bar_label(bars, fmt="%.2f", padding=3, size=9, bbox={"color": "white", "pad": 0})
    axes.axvline(1, color=_GREY, linestyle="--", linewidth=1, label="The Dockerfile", zorder=0)
    axes.set_yticks(range(len(titles)), titles)
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.set_xlabel("vllm-kiln ÷ a hand-written Dockerfile (lower is better)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    return figure


DRAWINGS = {"life.svg": life_of_an_image, "layers.svg": layers, "benchmark.svg": benchmark}


def save(figure: Figure, file: Path) -> None:
    """With no date and no random ids, so that the file changes only when the picture does."""
    with matplotlib.rc_context({"svg.hashsalt": file.name, "svg.fonttype": "path"}):
        figure.savefig(file, facecolor="white", metadata={"Date": None, "Creator": None})


def photograph(page: Path, file: Path) -> None:
    with tempfile.TemporaryDirectory() as profile:
        # The page loads nothing, so the browser gets no network. Its sandbox does not work as root.
        options = ["--no-sandbox", "--host-resolver-rules=MAP * ~NOTFOUND", "--disable-background-networking"]
        options += [f"--user-data-dir={profile}", "--hide-scrollbars", "--window-size=1100,900"]
        subprocess.run(["chromium", *options, f"--screenshot={file}", page.resolve().as_uri()], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--comparison", type=Path, metavar="PAGE", help="a page from `benchmarks/run comparing --html`"
    )
    arguments = parser.parse_args()
    for name, draw in DRAWINGS.items():
        save(draw(), PICTURES / name)
    if arguments.comparison:
        photograph(arguments.comparison, PICTURES / "comparison.png")


if __name__ == "__main__":
    main()
