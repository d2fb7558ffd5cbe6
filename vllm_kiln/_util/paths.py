"""Where the tool's own data is."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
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


def in_image_script(name: str) -> str:
    return (IN_IMAGE_SCRIPTS / f"{name}.py").read_text(encoding="utf-8")
