"""The points in vLLM's start at which a vendor may have overwritten our patches, so that they are checked again.

Every Python start in an image loads this file, so it imports only what the interpreter has already loaded.
"""

from __future__ import annotations

import sys

from ..import_hooks import after_call, is_imported, when_imported

# Vendors patch as vLLM is imported, and its command line is parsed before general plugins load.
_MODULES = ("vllm", "vllm.scripts", "vllm.entrypoints.cli.main")

_watching = False


def watch_vendors() -> None:
    global _watching
    if _watching:
        return
    _watching = True
    after_call("vllm.plugins", "load_general_plugins", recheck_applied)
    for module in _MODULES:
        if not is_imported(module):
            when_imported(module, recheck_applied)


def recheck_applied(*_: object) -> None:
    # Until `patch_set` is loaded, no set can have been applied.
    patch_set = sys.modules.get(f"{__package__}.patch_set")
    recheck = getattr(patch_set, "recheck", None)
    if recheck:
        recheck()
