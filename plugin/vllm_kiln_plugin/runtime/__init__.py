"""Runtime patches: changes to a module that are made as it is imported, in every process.

Every Python start in an image passes through here, so the public names load on first use.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .changes import Changes
    from .errors import NotNeeded, PatchError
    from .patch_set import PatchSet, recheck
    from .registry import arm

__all__ = ["Changes", "NotNeeded", "PatchError", "PatchSet", "arm", "recheck"]

_MODULES = {
    "Changes": "changes",
    "NotNeeded": "errors",
    "PatchError": "errors",
    "PatchSet": "patch_set",
    "arm": "registry",
    "recheck": "patch_set",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
