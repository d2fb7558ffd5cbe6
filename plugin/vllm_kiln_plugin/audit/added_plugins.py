"""Imports the vLLM plugins that the device adds, in a process of their own. It also runs as that process."""

from __future__ import annotations

import importlib
import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from .. import manifest
from ..vllm_plugins import VARIABLE, Plugin, Plugins, import_problem
from .image import Image, Verdict, judge, listed, noted

_SECONDS = 600


def added_plugins(image: Image) -> Verdict:
    plugins = Plugins(image.home, image.installed.values())
    if not plugins.added:
        return Verdict("skipped", "the device adds no vLLM plugin")
    left_out = plugins.left_out(image.environment)
    problems = []
    turned_off = []
    if VARIABLE in image.spec.get("env", {}):
        turned_off = [plugin.point.name for plugin in left_out]
    elif left_out:
        names = ",".join([image.environment[VARIABLE], *(plugin.point.name for plugin in left_out)])
        problems.append(
            f"the base's {VARIABLE} leaves out {listed(list(map(str, left_out)))}: "
            f'set {VARIABLE} = "{names}" under [env]'
        )
    wanted = [plugin for plugin in plugins.added if plugin not in left_out]
    outcomes = _import_in_a_child(wanted, image, plugins.may_need_a_card) if wanted else []
    problems += [detail for state, detail in outcomes if state == "broken"]
    imported = [detail for state, detail in outcomes if state == "imported"]
    needing_a_card = [detail for state, detail in outcomes if state == "needs-card"]
    return judge(
        problems,
        f"imported {listed(imported)}" if imported else "no plugin was imported",
        noted(needing_a_card, "only an accelerator can tell"),
        noted(turned_off, f"the device's {VARIABLE} turns off"),
        saw_anything=bool(imported),
    )


def _import_in_a_child(wanted: list[Plugin], image: Image, may_need_a_card: bool) -> list[list[str]]:
    """A state and a detail for each plugin. A plugin may crash its process, or print anything."""
    environment = {**image.environment, "KILN_HOME": str(image.home)}
    if may_need_a_card:
        environment["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as results, tempfile.TemporaryFile() as log:
        command = [sys.executable, "-m", __name__, results.name, *map(str, wanted)]
        try:
            ended = subprocess.run(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, timeout=_SECONDS
            )
            ending = f"ended Python with exit code {ended.returncode}"
        except subprocess.TimeoutExpired:
            ending = f"took more than {_SECONDS} seconds"
        outcomes = [json.loads(line) for line in results]
        log.seek(0)
        last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
    if len(outcomes) < len(wanted):
        problem = f"the import of {wanted[len(outcomes)]} {ending}"
        outcomes.append(["broken", f"{problem}: {last_line}" if last_line else problem])
    return outcomes


def _import_here(results: Path, wanted: list[str]) -> None:
    plugins = Plugins(manifest.home())
    by_description = {str(plugin): plugin for plugin in plugins.added}
    # A server has imported this much before it loads a plugin. Other checks judge vLLM itself.
    with suppress(Exception):
        importlib.import_module("vllm.plugins")
    for description in wanted:
        outcome = _outcome(by_description[description], plugins)
        with results.open("a", encoding="utf-8") as file:
            print(json.dumps(outcome), file=file)


def _outcome(plugin: Plugin, plugins: Plugins) -> tuple[str, str]:
    try:
        plugin.point.load()
    except (Exception, SystemExit) as error:
        state = "needs-card" if plugins.is_for_lack_of_a_card(plugin, error) else "broken"
        return state, import_problem(plugin, error)
    return "imported", f"{plugin.point.name} of {plugin.package}"


if __name__ == "__main__":
    _import_here(Path(sys.argv[1]), sys.argv[2:])
    os._exit(0)  # A plugin may have started a thread that never ends.
