from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import building, commands, fresh_runner, inner_loop, listing, publishing, pulling, serving
from benchmarks.contenders import Figures, Pair, made_pair
from vllm_kiln._util.progress import Progress
from vllm_kiln.host.machine import Machine
from vllm_kiln.site.site import open_site

PARTS: dict[str, Callable[[Pair], Figures]] = {
    "build": building.cold_build,
    "fresh": fresh_runner.fresh_runner,
    "rebuild": building.rebuilds,
    "commands": commands.command_times,
    "publish": publishing.sizes_and_pushes,
    "start": serving.first_token,
    "loop": inner_loop.restarts,
    "releases": listing.many_releases,
    "warm": serving.warm_start,
    "load": serving.under_load,
    "pull": pulling.bytes_to_pull,
}


def ratios(figures: Figures) -> dict[str, float]:
    pairs = {
        name: value for name, value in figures.items() if isinstance(value, dict) and "baseline" in value
    }
    return {name: round(value["ours"] / value["baseline"], 3) for name, value in pairs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/run")
    parser.add_argument("--json", type=Path, required=True, metavar="FILE", help="where to write the figures")
    parser.add_argument("--only", nargs="+", choices=PARTS, help="these parts, in this order")
    parser.add_argument(
        "--current-docker", action="store_true", help="as root: start a current Docker, and use it"
    )
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="keep the work there, for more runs with --only"
    )
    parser.add_argument(
        "--rounds", type=int, choices=(1, 2, 3), default=3, help="how often to time each rebuild"
    )
    arguments = parser.parse_args()
    os.environ.pop("CI", None)
    figures: dict[str, Any] = {}
    with ExitStack() as stack:
        site = open_site(os.environ, Progress())
        if arguments.current_docker:
            site = stack.enter_context(fresh_runner.empty_engine(site, current=True))
            os.environ.update(site.environment)
        pair = replace(stack.enter_context(made_pair(site, arguments.keep)), rounds=arguments.rounds)
        for name in arguments.only or PARTS:
            print(f"Measuring: {name}", file=sys.stderr, flush=True)
            figures |= PARTS[name](pair)
            result = {
                "format": 1,
                "ratios": ratios(figures),
                "figures": figures,
                "host": {"cpu": Machine().cpu_name(), "cores": os.cpu_count()},
            }
            arguments.json.write_text(json.dumps(result, indent=2) + "\n")
    print(json.dumps(ratios(figures), indent=2))


main()
