"""Build times. Ours always include the audit; the baseline has none."""

from __future__ import annotations

import json
import statistics
import uuid

from benchmarks.contenders import OURS, Figures, Pair, run, timed
from vllm_kiln.planning.context import write_folder


def _both(pair: Pair) -> Figures:
    seconds: Figures = {}
    report = pair.folder / "report.json"
    with timed(seconds, "ours"):
        pair.build_ours("--report", report)
    seconds["our_phases"] = json.loads(report.read_text())["images"][0]["timings"]
    with timed(seconds, "baseline"):
        pair.build_baseline()
    return seconds


def cold_build(pair: Pair) -> Figures:
    return {"cold_build": _both(pair)}


def rebuilds(pair: Pair) -> Figures:
    figures: Figures = {}
    edits = {
        "patch_rebuild": pair.edit_patch,
        "plugin_rebuild": pair.edit_plugin,
        "package_rebuild": pair.add_package,
    }
    for name, edit in edits.items():
        rounds = []
        for _ in range(pair.rounds):
            edit()
            rounds.append(_both(pair))
        medians = {side: statistics.median(times[side] for times in rounds) for side in ("ours", "baseline")}
        figures[name] = {**medians, "rounds": rounds}
    # What the engine takes to make any layer on an image of this size.
    write_folder(
        {"Dockerfile": f"FROM {OURS}\nRUN touch /tmp/{uuid.uuid4()}\n".encode()}, pair.folder / "empty"
    )
    with timed(figures, "empty_layer"):
        pair.docker_build(pair.folder / "empty")
    figures["storage_driver"] = run("docker", "info", "--format={{.Driver}}")
    return figures
