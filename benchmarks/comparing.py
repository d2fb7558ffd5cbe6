"""Can a comparison be trusted? An image must not be worse than itself, and each seeded regression must be named."""

from __future__ import annotations

import argparse
import json
import resource
import tempfile
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any

from support import seeded_regressions
from support.devices import DeviceFolder
from vllm_kiln import Comparison, Kiln


def built(kiln: Kiln, folder: Any, name: str, text: str, files: dict[str, str] | None = None) -> str:
    folder.add(name, text, files or {})
    return kiln.build(name, no_smoke=True, locked=False).image


def summary(comparison: Comparison) -> dict[str, Any]:
    return {
        "seconds": comparison.seconds,
        "blocking": [finding.full_name for finding in comparison.blocking],
        "noisy": [finding.full_name for finding in comparison.findings if finding.outcome == "noisy"],
        "changes": {entry.name: entry.change for entry in comparison.measurements},
    }


def totals(runs: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "runs": len(runs),
        "blocked": sum(bool(run["blocking"]) for run in runs),
        "noisy": Counter(name for run in runs for name in run["noisy"]),
        "median_seconds": median(run["seconds"] for run in runs),
        "longest_seconds": max(run["seconds"] for run in runs),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/run comparing")
    parser.add_argument("--json", type=Path, required=True, metavar="FILE", help="where to write the figures")
    parser.add_argument("--runs", type=int, default=20, help="how often to compare an image with itself")
    parser.add_argument(
        "--seeded",
        choices=("each", "together", "none"),
        default="together",
        help="put each regression into an image of its own, or all into one",
    )
    parser.add_argument(
        "--one-thread", action="store_true", help="give each server one thread, to share the machine"
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="where to write the last seeded comparison")
    arguments = parser.parse_args()
    variables = seeded_regressions.ONE_THREAD if arguments.one_thread else {}
    names = list(seeded_regressions.EXPECTED)
    groups = {"each": [[name] for name in names], "together": [names], "none": []}[arguments.seeded]
    figures: dict[str, Any] = {"format": 1, "seeded": [], "with_itself": []}

    def save() -> None:
        figures["tool_peak_bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        arguments.json.write_text(json.dumps(figures, indent=2) + "\n")

    with tempfile.TemporaryDirectory() as scratch:
        folder = DeviceFolder(Path(scratch, "images"))
        kiln = Kiln(folder.path)
        for group in groups:
            sound = built(kiln, folder, "bench-sound", *seeded_regressions.device_with([], variables))
            worse = built(
                kiln, folder, f"bench-{group[0]}", *seeded_regressions.device_with(group, variables)
            )
            result = summary(kiln.compare(sound, worse, html=arguments.html))
            missed = [name for name in group if seeded_regressions.EXPECTED[name] not in result["blocking"]]
            figures["seeded"].append({"regressions": group, "missed": missed, **result})
            save()
        cpu = built(kiln, folder, "bench-cpu", f'extends = "cpu"\n{seeded_regressions.env_lines(variables)}')
        for _ in range(arguments.runs):
            figures["with_itself"].append(summary(kiln.compare(cpu, cpu)))
            figures["totals"] = totals(figures["with_itself"])
            save()
    print(json.dumps({key: value for key, value in figures.items() if key != "with_itself"}, indent=2))


if __name__ == "__main__":
    main()
