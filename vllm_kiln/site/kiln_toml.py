"""Find and check `kiln.toml`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vllm_kiln import paths
from vllm_kiln.errors import UsageError, first_problems, suggestion
from vllm_kiln.site.other_tools import Source, config_home
from vllm_kiln.toml_files import read_toml
from vllm_kiln.user_files import user_path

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


def settings(environment: Mapping[str, str], folder: Path) -> Iterator[Source]:
    checkout = [] if paths.INSTALLED else [paths.DATA]
    usual = (place / "kiln.toml" for place in (folder, *checkout, config_home(environment) / "vllm-kiln"))
    if path := environment.get("KILN_CONFIG") or next(filter(os.path.lexists, usual), None):
        yield str(path), _read(Path(path))


def _read(path: Path) -> dict[str, Any]:
    document = read_toml(path)
    if document.pop("format", FORMAT) != FORMAT:
        raise UsageError(f"{path}: format: this vllm-kiln reads format {FORMAT}.", "Upgrade vllm-kiln.")
    values: dict[str, Any] = {"registries": document.pop("registries", {})}
    problems: list[tuple[str, str]] = []
    registries = values["registries"]
    if not isinstance(registries, dict) or not all(isinstance(to, str) for to in registries.values()):
        problems.append(
            ("registries", 'write each rewrite with both sides quoted: "quay.io" = "mirror.example/quay".')
        )
    if isinstance(document.get("mirrors"), dict):
        document.update({f"mirrors.{key}": value for key, value in document.pop("mirrors").items()})
    for key, value in document.items():
        if problem := _problem(key, value):
            problems.append((key, problem))
        elif key == "ca_bundle":
            values["ca_bundles"] = (str(user_path(value, path.parent)),)
        else:
            values[_KEYS[key][0]] = tuple(value) if isinstance(value, list) else value
    if problems:
        raise UsageError("\n".join(first_problems(path, problems, _worded)), "See docs/site-settings.md.")
    if values.get("python_index"):
        values["no_index"] = False
    return values


def _worded(problem: tuple[str, str]) -> str:
    key, text = problem
    return f"{key}: {text}{'' if key in (*_KEYS, 'registries') else suggestion(key, _KEYS)}"


def _problem(key: str, value: Any) -> str:
    if key not in _KEYS:
        return "unknown key."
    is_list = _KEYS[key][1]
    items = value if isinstance(value, list) else [value]
    if is_list != isinstance(value, list) or not all(isinstance(item, str) for item in items):
        return "must be a list of quoted addresses." if is_list else "must be quoted text."
    if any("\0" in item for item in items):
        return "holds a null character. Remove it."
    if key.startswith("mirrors.") and not all(item.startswith(("http://", "https://")) for item in items):
        return "must start with https:// or http://."
    return ""
