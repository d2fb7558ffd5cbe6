"""The list of patches that one build asks for."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .errors import PatchError
from .patch_files import Patch, load_patches


@dataclass(frozen=True)
class PlannedPatch:
    id: str
    variants: tuple[Patch, ...]  # One for each range of versions.
    inherited: bool  # It comes from the built-in devices, so it is skipped where it is out of range.

    @property
    def target(self) -> str:
        return self.variants[0].target

    @property
    def ranges(self) -> str:
        return " or ".join(variant.versions for variant in self.variants)

    def variant_for(self, version: str) -> Patch | None:
        fitting = [variant for variant in self.variants if variant.covers(version)]
        if len(fitting) > 1:
            raise PatchError(
                f"Patch {self.id} has {len(fitting)} files for {self.target} {version}. "
                "Give them Versions that do not overlap."
            )
        return fitting[0] if fitting else None


@dataclass(frozen=True)
class PatchPlan:
    patches: tuple[PlannedPatch, ...]
    versions: dict[str, str] = field(default_factory=dict)


def read_document(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise PatchError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != 1:
        raise PatchError(f"{path} is not in format 1. Use the release of vllm-kiln that wrote it.")
    return document


def _planned(entry: dict[str, Any], folder: Path) -> PlannedPatch:
    variants = load_patches([folder / name for name in entry["files"]], entry.get("target", ""))
    if {variant.id for variant in variants} != {entry["id"]}:
        raise PatchError(f"Patch {entry['id']} needs files named {entry['id']}[@LABEL].patch, and no others.")
    if len({variant.target for variant in variants}) > 1:
        raise PatchError(f"The files of patch {entry['id']} have different targets. Give each its own id.")
    return PlannedPatch(entry["id"], tuple(variants), bool(entry.get("inherited")))


def parse_plan(document: dict[str, Any], folder: Path) -> PatchPlan:
    """Files are relative to `folder`, unless absolute."""
    try:
        patches = tuple(_planned(entry, folder) for entry in document["patches"])
        versions = {name: str(version) for name, version in document.get("versions", {}).items() if version}
    except (AttributeError, KeyError, TypeError):
        raise PatchError('A plan needs "patches": a list of objects, each with "id" and "files".') from None
    counts = Counter(patch.id for patch in patches)
    repeated = sorted(name for name, count in counts.items() if count > 1)
    if repeated:
        raise PatchError(f"The plan lists {', '.join(repeated)} twice. Give each patch its own name.")
    return PatchPlan(patches, versions)


def load_plan(path: Path) -> PatchPlan:
    return parse_plan(read_document(path), path.parent)
