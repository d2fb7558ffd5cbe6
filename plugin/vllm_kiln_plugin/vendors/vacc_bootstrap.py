"""Vastai VACC: run the vendor's patching steps once in each process, in place of its own `exec_patching`.

A step that fails stops the process. Earlier `from x import y` copies of what the vendor replaced are updated, and
the count in `.bootinfos`, in the working folder, goes up by one.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from vllm_kiln_plugin.portable import SWITCH
from vllm_kiln_plugin.runtime import Changes, NotNeeded, PatchError, PatchSet, recheck
from vllm_kiln_plugin.runtime.errors import describe
from vllm_kiln_plugin.runtime.stopping import stop
from vllm_kiln_plugin.vendors._vacc_bootinfos import record_boot
from vllm_kiln_plugin.vendors._vacc_rebinding import rebinding_copies
from vllm_kiln_plugin.vendors._vacc_takeover import Takeover

VENDOR = "vllm_vacc"
PLATFORM = "vllm_vacc.platform.VaccPlatform"
MANAGER = "VllmPatchManager"

patch = PatchSet(
    reason="vllm_vacc's bootstrap can leave vLLM half patched, splits executor_base in two, and loses boot counts.",
    remove_when="vllm_vacc stops on a failed step, rebinds earlier imports and locks .bootinfos by itself.",
    upstream="https://github.com/Vastai/VastModelZOO",
    versions={"vllm": ">=0.11.0,<0.12"},
    processes=["front-end", "engine-core", "worker"],
)


# vLLM imports this module before any entry point, so the vendor's package has not run yet.
@patch.on_import("vllm.plugins", needs=["vllm.plugins:load_general_plugins()"])
def replace_bootstrap(module: ModuleType, changes: Changes) -> None:
    rehearsal = os.environ.get(SWITCH) == "1"
    if rehearsal and not os.environ.get("KILN_SIMULATED_CARD"):
        raise NotNeeded("portable mode, with no simulated card")
    bootstrap = _Bootstrap(rehearsal)
    takeover = Takeover(VENDOR, "exec_patching", bootstrap.exec_patching, changes)
    if not rehearsal:
        takeover.install()

    def load_general_plugins(original: Callable[[], None]) -> None:
        original()
        if bootstrap.running:
            return
        if not rehearsal:
            _require_platform()
            takeover.replace_if_bound()
        bootstrap.exec_patching()
        recheck()

    changes.wrap(module, "load_general_plugins", load_general_plugins)


class _Bootstrap:
    def __init__(self, rehearsal: bool) -> None:
        self._rehearsal = rehearsal
        self._started = False
        self.running = False

    def exec_patching(self) -> None:
        # The steps import modules that may call this again, so `_started` is set before they run.
        if self._started:
            return
        self._started = True
        self.running = True
        try:
            self._run()
        finally:
            self.running = False

    def _run(self) -> None:
        if self._rehearsal:
            patch.detail = f"rehearsal in portable mode: {VENDOR}'s steps are skipped"
        elif not _run_vendor_steps():
            patch.detail = f"{VENDOR} had already patched this process"
            return
        record_boot()


def _run_vendor_steps() -> bool:
    step = f"import {VENDOR}.vllm_patch"
    try:
        with rebinding_copies(VENDOR):
            steps = importlib.import_module(f"{VENDOR}.vllm_patch")
            step = f"import {MANAGER}"
            manager = _find_manager(steps)
            if manager.patched:
                return False
            for step in ("regist_mock_module", "patch_torch"):
                getattr(steps, step)()
            for step in ("patch_vllm", "patch_vllm_v1"):
                getattr(steps, step)(manager)
        # This step has its own block, so that copies in the modules that the steps imported are rebound too.
        step = "apply_patches"
        with rebinding_copies(VENDOR):
            manager.apply_patches()
    except Exception as error:
        _fail(f"{VENDOR}'s step {step} failed: {describe(error)}")
    return True


def _find_manager(steps: ModuleType) -> Any:
    """The vendor does not document which module defines its manager."""
    package = importlib.import_module(VENDOR)
    for module in (steps, package):
        if hasattr(module, MANAGER):
            return getattr(module, MANAGER)
    folder = Path(package.__path__[0])
    for path in folder.rglob("*.py"):
        if f"class {MANAGER}".encode() in path.read_bytes():
            name = ".".join((VENDOR, *path.relative_to(folder).with_suffix("").parts))
            return getattr(importlib.import_module(name.removesuffix(".__init__")), MANAGER)
    raise PatchError(f"no module of {VENDOR} defines it")


def _require_platform() -> None:
    kind = type(importlib.import_module("vllm.platforms").current_platform)
    found = f"{kind.__module__}.{kind.__qualname__}"
    if found == PLATFORM:
        return
    if importlib.util.find_spec(VENDOR) is None:
        _fail(f"{VENDOR} is not installed; build on Vastai's base image")
    _fail(
        f"the platform is {found}, not {PLATFORM}; check that {VENDOR} imports and that VLLM_PLUGINS allows it"
    )


def _fail(problem: str) -> NoReturn:
    # The vendor's steps cannot be rolled back, so the process must end.
    patch.state = "failed"
    patch.detail = problem
    stop(f"runtime patch {patch.id} failed: {problem}")
