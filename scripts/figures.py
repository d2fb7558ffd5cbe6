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
        f"- The compressed image has {share('image_size')} of the size, "
        f"and gives its first token in {share('first_token')} of the time."
    )


def single_rows() -> list[tuple[str, str]]:
    figures = _stored(_ENGINES[0])
    releases = figures["releases"]
    soak = figures["soak"]
    seconds = {
        "What `serve --build` adds to a server's start, after you edit a patch": figures["patch_restart"][
            "added"
        ],
        "The same, after you edit a file of a vLLM tree": figures["tree_restart"]["added"],
        "A build with nothing changed": figures["unchanged_build"],
        "`patches check`": figures["patches_check"],
        "`list`": figures["list_12"],
        f"`releases`, in a repository of {releases['tags']:,} tags": releases["seconds"],
        "The first token of `cpu-native`": figures["warm_start"]["ours"],
        "The same, without its stored model information": figures["warm_start"]["baseline"],
    }
    rates = {
        "One request on `cpu`": figures["portable_batch1"]["ours"],
        "One request on `cpu-native`": figures["portable_batch1"]["baseline"],
        "16 requests at once on `cpu`": figures["portable_batch16"]["ours"],
        "16 requests at once on `cpu-native`": figures["portable_batch16"]["baseline"],
    }
    load = f"Failures in {soak['requests']} requests to `cpu`, of which a third are cancelled midway"
    return [
        ("The `cpu` image, unpacked", f"{figures['image_size']['ours_unpacked'] / 1e9:.2f} GB"),
        *((title, _amount(value, "s")) for title, value in seconds.items()),
        *((title, _amount(value, "tokens/s")) for title, value in rates.items()),
        (load, str(soak["errors"])),
    ]
