"""Gives any UID a name, a home that it can write to, and the caches that were mounted for it."""

from __future__ import annotations

import os
import pwd
import tempfile
from collections.abc import Mapping
from pathlib import Path

from . import StartError
from .limits import text_of

# Where vLLM's own image has its cache, and so where its documentation mounts one.
ROOTS_CACHE = Path("/root/.cache/huggingface")
MOUNTS = Path("/proc/self/mountinfo")


def misplaced_cache(environment: dict[str, str]) -> list[str]:
    """Use a cache that is mounted in root's home, if this user can. Returns the notes to print."""
    chosen = [environment[name] for name in ("HF_HOME", "HF_HUB_CACHE") if environment.get(name)]
    proper = Path(environment.get("HOME") or "/", ".cache/huggingface")
    mounts = {Path(line.split()[4]) for line in text_of(MOUNTS).splitlines()}
    is_mounted_for_root = bool(mounts & {*ROOTS_CACHE.parents[:2], ROOTS_CACHE, ROOTS_CACHE / "hub"})
    is_mounted_properly = bool(mounts & {proper.parent, proper, proper / "hub"})
    if not is_mounted_for_root or is_mounted_properly or environment.get("XDG_CACHE_HOME"):
        return []
    if not all(path.startswith("/root/") for path in chosen):
        return []
    if not os.access(ROOTS_CACHE.parent, os.X_OK):
        also = ", and unset HF_HOME" if chosen else ""
        return [
            f"WARNING: the Hugging Face cache at {ROOTS_CACHE} is not used, because this image runs as user "
            f"{os.getuid()}, who cannot enter /root. Mount it at {proper}{also}."
        ]
    if chosen or proper == ROOTS_CACHE:
        return []
    environment["HF_HOME"] = str(ROOTS_CACHE)
    return [f"Using the Hugging Face cache that is mounted at {ROOTS_CACHE}."]


def settle(environment: Mapping[str, str]) -> dict[str, str]:
    """Make sure that the user has a name and a writable home. Returns the variables to change."""
    scratch = Path(environment.get("TMPDIR") or "/tmp")
    if not is_writable(scratch):
        raise StartError(
            f"UID {os.getuid()} cannot write to {scratch}, which vLLM needs. "
            f"Add --tmpfs {scratch} to docker run, or mount an emptyDir there in Kubernetes."
        )
    changes = _user_name(environment)
    home = Path(environment.get("HOME") or "/nonexistent")
    cache = home / ".cache"
    if is_writable(home) and (is_writable(cache) or not os.path.lexists(cache)):
        return changes
    fallback = scratch / f"vllm-kiln-home-{os.getuid()}"
    fallback.mkdir(mode=0o700, exist_ok=True)
    changes["HOME"] = str(fallback)
    if "XDG_CACHE_HOME" not in environment:
        changes |= {name: str(path) for name, path in _mounted(cache, environment) if name not in environment}
    return changes


def _mounted(cache: Path, environment: Mapping[str, str]) -> list[tuple[str, Path]]:
    """Caches under the old home. Docker makes the parents of a mount as root, so this case is common."""
    folders = [("VLLM_CACHE_ROOT", cache / "vllm"), ("MODELSCOPE_CACHE", cache / "modelscope/hub")]
    found = [(name, path) for name, path in folders if is_writable(path)]
    hugging_face = cache / "huggingface"
    if is_writable(hugging_face):
        found.append(("HF_HOME", hugging_face))
    elif "HF_HOME" not in environment:
        # HF_HOME itself must stay writable, for a model's own code and for download logs.
        parts = [("HF_HUB_CACHE", hugging_face / "hub"), ("HF_TOKEN_PATH", hugging_face / "token")]
        found += [(name, path) for name, path in parts if os.access(path, os.R_OK)]
    return found


def _user_name(environment: Mapping[str, str]) -> dict[str, str]:
    """torch calls `getpass.getuser`, which fails with neither a variable nor a passwd entry."""
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        return {name: "kiln" for name in ("USER", "LOGNAME") if not environment.get(name)}
    return {}


def is_writable(folder: Path) -> bool:
    try:
        with tempfile.TemporaryFile(dir=folder):
            return True
    except OSError:
        return False
