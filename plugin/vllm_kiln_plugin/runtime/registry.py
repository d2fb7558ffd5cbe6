"""The sets that are armed in this process. A patch file is loaded only once its targets are imported.

Every Python start in an image loads this file, so it imports only what the interpreter already holds.
"""

from __future__ import annotations

import os
import sys

from ..import_hooks import after_call, is_imported, when_imported
from . import index
from .errors import DeclarationError, PatchError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

    from .patch_set import PatchSet

SWITCH = "KILN_PATCHES"
# Vendors patch as vLLM is imported, and its command line is parsed before general plugins load.
_CHECKPOINTS = ("vllm", "vllm.scripts", "vllm.entrypoints.cli.main")

armed: dict[str, Armed] = {}
_declared_versions: dict[str, str] = {}
_watching = False


class Armed:
    def __init__(self, entry: index.Entry, source: str, patch: PatchSet | None = None) -> None:
        self.entry, self.source, self.patch, self.problem = entry, source, patch, ""

    def waiting_for(self) -> list[str]:
        return [module for module in self.entry.modules if not is_imported(module)]

    def status(self) -> tuple[str, str]:
        if self.problem:
            return "failed", self.problem
        if self.patch and self.patch.state != "armed":
            return self.patch.state, self.patch.detail
        if self.entry.skipped:
            return "not-needed", self.entry.skipped
        waiting = ", ".join(self.waiting_for())
        return (
            "armed",
            f"{waiting} has not been imported" if waiting else "it was undone, or its hook did not run",
        )

    def watch(self) -> None:
        for module in () if self.entry.skipped else self.entry.modules:
            when_imported(module, self._apply_if_ready)

    def _apply_if_ready(self, _module: object) -> None:
        if self.status()[0] == "armed" and not self.waiting_for():
            try:
                self.patch = self.patch or load(self.source)
                self.patch.apply()
            except Exception as error:
                if not self.patch or self.patch.state != "failed":
                    self.problem = describe(error)
            _rewrite_report()
        state, detail = self.status()
        if state == "failed":
            stop(f"runtime patch {self.entry.id} failed: {detail}")


def is_switched_off() -> bool:
    return os.environ.get(SWITCH) == "off"


def is_file(source: str) -> bool:
    return source.endswith(".py")


def id_of(source: str) -> str:
    return os.path.basename(source).removesuffix(".py").replace("_", "-")


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, PatchError) else f"{type(error).__name__}: {error}"


def version_of(package: str) -> str:
    from ..source_patches.installed import find_version

    return _declared_versions.get(package.replace("-", "_")) or find_version(package)


def load(source: str) -> PatchSet:
    from importlib import import_module, util

    from .declarations import path_of
    from .patch_set import PatchSet

    path, name = path_of(source), id_of(source).replace("-", "_")
    if is_file(source):
        spec = util.spec_from_file_location(f"vllm_kiln_patch_{name}", path)
        assert spec is not None
        assert spec.loader is not None
        module = sys.modules[spec.name] = util.module_from_spec(spec)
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
    patch.is_in_range()
    entry = index.Entry(id_of(source), not is_file(source), False, list(patch.processes), patch.modules, "")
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
    _declared_versions.update(versions)
    for entry in entries:
        watch_vendors()
        if entry.id not in armed:
            armed[entry.id] = Armed(entry, entry.source(home))
            armed[entry.id].watch()


def watch_vendors() -> None:
    global _watching
    if not _watching:
        _watching = True
        after_call("vllm.plugins", "load_general_plugins", recheck_applied)
        for module in _CHECKPOINTS:
            if not is_imported(module):
                when_imported(module, recheck_applied)


def recheck_applied(*_: object) -> None:
    recheck: Callable[[], None] | None = getattr(sys.modules.get(f"{__package__}.patch_set"), "recheck", None)
    if recheck:
        recheck()


def states() -> dict[str, dict[str, str]]:
    return {name: dict(zip(("state", "detail"), each.status(), strict=True)) for name, each in armed.items()}


def _rewrite_report() -> None:
    if report := sys.modules.get("vllm_kiln_plugin.process_report"):
        report.rewrite()


def stop(problem: str) -> NoReturn:
    """End the process. vLLM logs a plugin's exception and carries on, so an ordinary one would not."""
    end_server(
        f"{problem.rstrip('.')}. Stopping, so that vLLM does not run unpatched. "
        "Correct the cause, or take the patch out of the device, and rebuild the image."
    )


def end_server(cause: str) -> NoReturn:
    """The container then ends with our exit code and `cause`, whichever of its processes this is."""
    from .. import last_words

    message = f"vllm-kiln: {cause}"
    if not os.environ.get("KILN_SERVER_PID"):
        raise SystemExit(message)
    try:
        last_words.leave(PatchError.exit_code, cause)
        print(message, file=sys.stderr, flush=True)
        _rewrite_report()
        if multiprocessing := sys.modules.get("multiprocessing"):
            for child in multiprocessing.active_children():
                child.terminate()
    finally:
        # A thread or a bare `except` would swallow SystemExit.
        os._exit(PatchError.exit_code)
