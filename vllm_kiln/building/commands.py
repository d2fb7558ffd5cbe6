"""Run a step's command in a container of the image below, and keep what it changed."""

import os
import re
import shlex
from dataclasses import replace
from pathlib import Path

from vllm_kiln.building.capturing import SCRATCH, capture, capture_call, capturing_launch
from vllm_kiln.building.downloads import laid_out, link_folder, package_manager_settings
from vllm_kiln.building.failures import step_failure
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.engine.client import Engine, Image
from vllm_kiln.engine.network import network_settings
from vllm_kiln.oci.store import StepResult
from vllm_kiln.planning.context import write_folder
from vllm_kiln.planning.plan import Plan
from vllm_kiln.planning.steps import Command
from vllm_kiln.site.site import Site

_SNAPSHOT = f"{SCRATCH}/.before.json"
# How a step that succeeds tells the user something.
_NOTE = re.compile(r"^vllm-kiln note: (.*)", re.MULTILINE)


def run_command(engine: Engine, plan: Plan, step: Command, parent: Image) -> StepResult:
    site = engine.site
    log = site.cache.new_log(plan.device.name, step.name)
    network, proxies = network_settings(site) if step.needs_network else ("none", {})
    with site.cache.scratch() as folder:
        launch = capturing_launch(parent, _calls(step), folder / "capture")
        mounts = {**launch.mounts, **_write_inputs(step, folder, site)}
        launch = replace(launch, mounts=mounts, network=network, environment=proxies)
        # A mount would inherit `noexec`, and the installers are in it.
        if os.statvfs(folder).f_flag & os.ST_NOEXEC:
            launch = launch.with_copies()
        captured = capture(engine, launch, step.name, log)
    if captured.failure:
        output = log.text() or captured.failure
        raise step_failure(f"The {step.name} layer", output, log, network, engine, parent)
    for note in _NOTE.findall(log.text()):
        site.progress.note(f"note: {note}")
    return StepResult(layers=captured.layers)


def _calls(step: Command) -> list[str]:
    command = f"{shlex.join(step.command)} 3>&-"
    bins = "none" if step.bins is None else str(step.bins)
    if step.python is None:
        return [command, capture_call(["python"], "all", bins, *step.watched)]
    return [
        capture_call(step.python, "before", _SNAPSHOT, *step.watched),
        command,
        capture_call(step.python, "after", _SNAPSHOT, bins),
    ]


def _write_inputs(step: Command, folder: Path, site: Site) -> dict[str, Path]:
    """Return the folders to mount, by their paths in the container."""
    settings = {"site.json": package_manager_settings(site)} if step.reads_site else {}
    write_folder({**step.files, **settings}, folder / "inputs")
    if not step.downloads:
        return {"/inputs": folder / "inputs"}
    link_folder(laid_out(step.downloads, Packages(site)), folder / "downloads")
    return {"/inputs": folder / "inputs", "/kiln-downloads": folder / "downloads"}
