"""What the build recorded about this image, under /opt/kiln, and where a running server keeps its state."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

FORMAT = 1
LAYERS = ("base", "dependencies", "vllm")


class ManifestError(Exception):
    """A record is absent, damaged or of another format."""


def home() -> Path:
    return Path(os.environ.get("KILN_HOME") or "/opt/kiln")


def state_folder(environment: Mapping[str, str]) -> str:
    return environment.get("KILN_STATE_DIR") or "/tmp/vllm-kiln"


def read(path: Path, key: str) -> dict[str, Any]:
    """The table under `key` in a versioned record."""
    remedy = "Rebuild the image, and mount nothing over that folder."
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ManifestError(f"cannot read {path}: {getattr(error, 'strerror', error)}. {remedy}") from error
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise ManifestError(f"{path} is not in format {FORMAT}. {remedy}")
    table = record.get(key)
    if not isinstance(table, dict):
        raise ManifestError(f'{path} has no "{key}" table. {remedy}')
    return table


def spec(folder: Path) -> dict[str, Any]:
    return read(folder / "device.json", "spec")


def own_model(folder: Path) -> dict[str, str]:
    """The `name` and `folder` of the model that the image contains, if there is one."""
    with suppress(ManifestError):
        return read(folder / "device.json", "model")
    return {}


def locked_packages(folder: Path) -> dict[str, str]:
    """The version of every package that the lock installed. A later layer replaces an earlier one's."""
    packages: dict[str, str] = {}
    for layer in LAYERS:
        packages |= read(folder / "installed" / f"{layer}.json", "packages")
    steps = folder / "installed/steps.json"
    if steps.exists():
        packages |= read(steps, "packages")
    return {name: version for name, version in packages.items() if version}  # A step may remove one.


def protected_packages(folder: Path) -> dict[str, Any]:
    return read(folder / "protected.json", "packages")
