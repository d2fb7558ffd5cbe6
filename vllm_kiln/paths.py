"""Where the tool's own data and its cache are."""

from __future__ import annotations

import os
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
INSTALLED = (PACKAGE / "data").is_dir()
DATA = PACKAGE / "data" if INSTALLED else PACKAGE.parent

BUILT_IN_DEVICES = DATA / "images"
STAND_INS = BUILT_IN_DEVICES / "stand-ins"
TEMPLATES = DATA / "templates"
PLUGIN = DATA / "plugin"
BUILT_IN_PATCHES = PLUGIN / "patches"
BUILT_IN_RUNTIME_PATCHES = PLUGIN / "vllm_kiln_plugin/vendors"
IN_IMAGE_SCRIPTS = PACKAGE / "in_image"
REQUIREMENTS = DATA / "requirements.txt"


def cache_root() -> Path:
    if named := os.environ.get("KILN_CACHE_DIR"):
        return Path(named).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vllm-kiln").absolute()


def cache_folder(*parts: str) -> Path:
    """Return a folder in the tool's cache, creating it."""
    folder = cache_root().joinpath(*parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder
