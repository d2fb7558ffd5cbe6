"""The benchmark's stored results, under the names that the manual's tables and its chart give them."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_RESULTS = Path(__file__).resolve().parents[1] / "benchmarks/results"
_ENGINES = ("20.10", "28.5")
# Each figure's title, its unit, and what its value is divided by to give that unit.
_PAIRED = {
    "cold_build": ("A build with no cache", "s", 1),
    "patch_rebuild": ("A rebuild after a patch changes", "s", 1),
    "plugin_rebuild": ("A rebuild after the plugin changes", "s", 1),
    "package_rebuild": ("Adding one small package", "s", 1),
    "fresh_runner": ("A new patch, from an empty engine to the push", "s", 1),
    "first_token": ("From docker run to the first token", "s", 1),
    "image_size": ("The compressed image", "MB", 1e6),
    "package_pull": ("New layers after one package is updated", "MB", 1e6),
    "os_pull": ("New layers after the OS is updated", "MB", 1e6),
}


@dataclass(frozen=True)
class Paired:
    """One measurement of vllm-kiln and of the hand-written Dockerfile."""

    title: str
    engine: str
    unit: str
    ours: float
    baseline: float

    @property
    def ratio(self) -> float:
        return self.ours / self.baseline


def _stored(engine: str) -> dict[str, Any]:
    results = json.loads((_RESULTS / f"docker-{engine}.json").read_text(encoding="utf-8"))
    return dict(results["figures"])


def paired() -> list[Paired]:
    stored = {engine: _stored(engine) for engine in _ENGINES}
    return [
        Paired(title, engine, unit, figures[name]["ours"] / scale, figures[name]["baseline"] / scale)
        for name, (title, unit, scale) in _PAIRED.items()
        for engine, figures in stored.items()
        if name in figures
    ]


def _amount(value: float, unit: str) -> str:
    return f"{value:.1f} {unit}" if value < 20 else f"{value:.0f} {unit}"


def paired_rows() -> list[tuple[str, ...]]:
    return [
        (
            figure.title,
            figure.engine,
            _amount(figure.ours, figure.unit),
            _amount(figure.baseline, figure.unit),
            f"{figure.ratio:.2f}",
        )
        for figure in paired()
    ]


def headlines() -> str:
    old_docker, current_docker = map(_stored, _ENGINES)

    def share(name: str) -> str:
        return f"{old_docker[name]['ours'] / old_docker[name]['baseline']:.0%}"

    def rebuild(figures: dict[str, Any]) -> str:
        times = figures["patch_rebuild"]
        return f"{_amount(times['ours'], 's')} against {_amount(times['baseline'], 's')}"

    return (
        f"- A build with no cache takes {share('cold_build')} of the Dockerfile's time on Docker {_ENGINES[0]}.\n"
        f"- After a patch changes, a rebuild and its audit take {rebuild(old_docker)} on Docker {_ENGINES[0]}, "
        f"and {rebuild(current_docker)} on Docker {_ENGINES[1]}.\n"
        f"- The image has {share('image_size')} of the size, "
        f"and gives its first token in {share('first_token')} of the time."
    )


def single_rows() -> list[tuple[str, str]]:
    figures = _stored(_ENGINES[0])
    releases = figures["releases"]
    soak = figures["soak"]

    def seconds(*names: str) -> str:
        return "; ".join(_amount(figures[name], "s") for name in names)

    def both_sides(name: str, unit: str) -> str:
        return "; ".join(_amount(figures[name][side], unit) for side in ("ours", "baseline"))

    def added(*names: str) -> str:
        return "; ".join(_amount(figures[name]["added"], "s") for name in names)

    return [
        ("The `cpu` image, unpacked", f"{figures['image_size']['ours_unpacked'] / 1e9:.2f} GB"),
        (
            "What `serve --build` adds to the server's own start, after you edit a patch; a file of a vLLM tree",
            added("patch_restart", "tree_restart"),
        ),
        ("A build with nothing changed; `patches check`", seconds("unchanged_build", "patches_check")),
        ("`--help`; `list`; `list` with 120 devices", seconds("help", "list_12", "list_120")),
        (f"`releases`, in a repository of {releases['tags']:,} tags", _amount(releases["seconds"], "s")),
        (
            "The first token of `cpu-native`, with its stored model information; without it",
            both_sides("warm_start", "s"),
        ),
        ("One request on `cpu`; on `cpu-native`", both_sides("portable_batch1", "tokens/s")),
        ("16 requests at once on `cpu`; on `cpu-native`", both_sides("portable_batch16", "tokens/s")),
        (
            f"Failures in {soak['requests']} requests to `cpu`, of which a third are cancelled midway",
            str(soak["errors"]),
        ),
    ]
