"""The sets that are armed in this process. A patch file is loaded only once its targets are imported.

Every Python start in an image loads this file, so it imports only what the interpreter has already loaded.
"""

from __future__ import annotations

import os
import sys

from ..import_hooks import is_imported, when_imported
from . import index
from .checkpoints import watch_vendors
from .errors import DeclarationError, PatchError, describe
from .index import id_of, is_file
from .stopping import rewrite_report, stop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .patch_set import PatchSet

SWITCH = "KILN_PATCHES"

armed: dict[str, Armed] = {}


class Armed:
    def __init__(self, entry: index.Entry, source: str, patch: PatchSet | None = None) -> None:
        self.entry = entry
        self.source = source
        self.patch = patch
        self.problem = ""

    def waiting_for(self) -> list[str]:
        return [module for module in self.entry.modules if not is_imported(module)]

    def status(self) -> tuple[str, str]:
        if self.problem:
            return "failed", self.problem
        if self.patch and self.patch.state != "armed":
            return self.patch.state, self.patch.detail
        if self.entry.skipped:
            return "not-needed", self.entry.skipped
        if waiting := ", ".join(self.waiting_for()):
            return "armed", f"{waiting} has not been imported"
        return "armed", "it was undone, or its hook did not run"

    def watch(self) -> None:
        if self.entry.skipped:
            return
        for module in self.entry.modules:
            when_imported(module, self._apply_if_ready)

    def _apply_if_ready(self, _module: object) -> None:
        state, _ = self.status()
        if state == "armed" and not self.waiting_for():
            try:
                self.patch = self.patch or load(self.source)
                self.patch.apply()
            except Exception as error:
                if not self.patch or self.patch.state != "failed":
                    self.problem = describe(error)
            rewrite_report()
        state, detail = self.status()
        if state == "failed":
            stop(f"runtime patch {self.entry.id} failed: {detail}")


def is_switched_off() -> bool:
    return os.environ.get(SWITCH) == "off"


def load(source: str) -> PatchSet:
    from importlib import import_module, util

    from .declarations import path_of
    from .patch_set import PatchSet

    path = path_of(source)
    name = id_of(source).replace("-", "_")
    if is_file(source):
        spec = util.spec_from_file_location(f"vllm_kiln_patch_{name}", path)
        assert spec is not None
        assert spec.loader is not None
        module = util.module_from_spec(spec)
        sys.modules[spec.name] = module
        spec.loader.exec_module(module)
    else:
        module = import_module(f"vllm_kiln_plugin.vendors.{name}")
    sets = {value for value in vars(module).values() if isinstance(value, PatchSet)}
    if len(sets) != 1:
        raise DeclarationError(f"{path} must declare one PatchSet, not {len(sets)}.")
    return sets.pop()


def arm(source: str | os.PathLike[str]) -> PatchSet:
    """Apply a built-in set, or the one in a file, as soon as its targets are imported. Arming twice does nothing."""
    source = os.fspath(source)
    known = armed.get(id_of(source))
    if known:
        known.patch = known.patch or load(known.source)
        return known.patch
    patch = load(source)
    patch.is_in_range()  # Out of range, this marks the set `not-needed`.
    entry = index.Entry(
        id=id_of(source),
        built_in=not is_file(source),
        inherited=False,
        processes=list(patch.processes),
        modules=patch.modules,
        skipped="",
    )
    armed[entry.id] = Armed(entry, source, patch)
    watch_vendors()
    armed[entry.id].watch()
    return patch


def arm_installed() -> None:
    if is_switched_off():
        return
    home = index.default_home()
    try:
        entries, versions = index.read(home)
    except PatchError as error:
        # Python would print an error in a .pth file and carry on. Other programs in the image may still run.
        message = str(error)
        when_imported("vllm", lambda _: stop(message))
        return
    index.declared_versions.update(versions)
    for entry in entries:
        watch_vendors()
        if entry.id not in armed:
            armed[entry.id] = Armed(entry, entry.source(home))
            armed[entry.id].watch()


def states() -> dict[str, dict[str, str]]:
    found = {}
    for name, armed_set in armed.items():
        state, detail = armed_set.status()
        found[name] = {"state": state, "detail": detail}
    return found
