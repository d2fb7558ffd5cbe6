"""Find and check `kiln.toml`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_kiln import paths
from vllm_kiln.errors import UsageError, suggestion
from vllm_kiln.site.other_tools import config_home
from vllm_kiln.toml_files import read_toml

FORMAT = 1

# Key in the file -> (field of Site, whether it is a list).
_KEYS = {
    "ca_bundle": ("ca_bundles", False),
    "proxy": ("proxy", False),
    "no_proxy": ("no_proxy", False),
    "build_network": ("build_network", False),
    "insecure_registries": ("insecure_registries", True),
    "mirrors.python": ("python_index", False),
    "mirrors.extra_python": ("extra_python_indexes", True),
    "mirrors.conda": ("conda_channel", False),
    "mirrors.apt": ("apt_mirror", False),
    "mirrors.dnf": ("dnf_mirror", False),
    "mirrors.huggingface": ("huggingface", False),
}


def settings(environment: Mapping[str, str], folder: Path) -> dict[str, Any]:
    if named := environment.get("KILN_CONFIG"):
        return _read(Path(named))
    checkout = [] if paths.INSTALLED else [paths.DATA]
    for candidate in (folder, *checkout, config_home(environment) / "vllm-kiln"):
        if (candidate / "kiln.toml").is_file():
            return _read(candidate / "kiln.toml")
    return {}


def _read(path: Path) -> dict[str, Any]:
    document = read_toml(path)
    if document.pop("format", FORMAT) != FORMAT:
        raise UsageError(f"{path}: format: this vllm-kiln reads format {FORMAT}.", "Upgrade vllm-kiln.")
    values: dict[str, Any] = {"registries": document.pop("registries", {})}
    problems = []
    registries = values["registries"]
    if not isinstance(registries, dict) or not all(isinstance(to, str) for to in registries.values()):
        problems.append(
            'registries: write each rewrite with both sides quoted: "quay.io" = "mirror.example/quay".'
        )
    if isinstance(document.get("mirrors"), dict):
        document.update({f"mirrors.{key}": value for key, value in document.pop("mirrors").items()})
    for key, value in document.items():
        if problem := _problem(key, value):
            problems.append(f"{key}: {problem}")
        elif key == "ca_bundle":
            values["ca_bundles"] = (str(path.parent.absolute() / Path(value).expanduser()),)
        else:
            values[_KEYS[key][0]] = tuple(value) if isinstance(value, list) else value
    if problems:
        raise UsageError(
            "\n".join(f"{path}: {problem}" for problem in problems), "See docs/site-settings.md."
        )
    if values.get("python_index"):
        values["no_index"] = False
    return values


def _problem(key: str, value: Any) -> str:
    if key not in _KEYS:
        return f"unknown key.{suggestion(key, _KEYS)}"
    is_list = _KEYS[key][1]
    items = value if isinstance(value, list) else [value]
    if is_list != isinstance(value, list) or not all(isinstance(item, str) for item in items):
        return "must be a list of quoted addresses." if is_list else "must be quoted text."
    if key.startswith("mirrors.") and not all(item.startswith(("http://", "https://")) for item in items):
        return "must start with https:// or http://."
    return ""
