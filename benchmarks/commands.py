"""The verbs that should feel instant, and how they grow with the number of devices."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from functools import partial

from benchmarks.contenders import Figures, Pair, timed
from vllm_kiln.devices.catalog import Catalog
from vllm_kiln.planning.context import write_folder

_RUNS = 3


def _median_seconds(action: Callable[[], object]) -> float:
    seconds: Figures = {}
    for number in range(_RUNS):
        with timed(seconds, str(number)):
            action()
    return float(statistics.median(seconds.values()))


def command_times(pair: Pair) -> Figures:
    check = partial(pair.kiln, "patches", "check", "--device=cpu", "--vllm=0.33.0")
    check()  # It downloads the release.
    figures: Figures = {
        "help": _median_seconds(partial(pair.kiln, "--help")),
        "unchanged_build": _median_seconds(pair.build_ours),
        "patches_check": _median_seconds(check),
    }
    parents = Catalog().names()
    for count in (12, 120):
        folder = pair.folder / f"{count}-devices"
        folder.mkdir(exist_ok=True)
        more = range(count - len(parents))
        write_folder(
            {f"d{n}/device.toml": f'extends = "{parents[n % len(parents)]}"'.encode() for n in more}, folder
        )
        for verb, *words in (
            ["list"],
            ["matrix"],
            ["render", "--device=all", f"--out={pair.folder}/rendered"],
        ):
            figures[f"{verb}_{count}"] = _median_seconds(partial(pair.kiln, verb, "--images", folder, *words))
    return figures
