"""Keep a parent's `[trim]` away from the packages that its children add."""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, cast

from vllm_kiln.devices.trimming import InheritedTrim
from vllm_kiln.downloads.store import LockedFile
from vllm_kiln.locking.lock_file import Lock
from vllm_kiln.planning.layers import Layer

UNTRIMMED = "untrimmed"


def lowest_layer(layer: Layer, lock: Lock, inherited: Sequence[InheritedTrim]) -> Layer:
    """The layer of vLLM's dependencies. Where the lock is stacked, it is the parent's own layer."""
    unstripped = set(_trim(layer)["unstripped"])
    if lock.stacking:
        return _with_trim(layer, unstripped & set(lock.stacking.listed_below), [])
    if unstripped:
        unstripped |= _projects(lock)
    spared = [_spared(parent, parent.added_later | _projects(lock)) for parent in inherited]
    return _with_trim(layer, unstripped, spared)


def upper_layer(layer: Layer, packages: set[str], lock: Lock, inherited: Sequence[InheritedTrim]) -> Layer:
    """A layer of added packages. Only its own packages are named, so that a child's names do not change it."""
    spared = []
    for parent in inherited:
        if packages.isdisjoint(parent.listed):
            spared.append(_spared(parent, packages))
        elif named := packages & (parent.added_later | _projects(lock)):
            spared.append(_spared(parent, named))
    return _with_trim(layer, packages if _trim(layer)["unstripped"] else (), spared)


def restoring_layer(layer: Layer, lock: Lock, inherited: Sequence[InheritedTrim]) -> Layer | None:
    """Installs again, whole, what a child names and the parent's layer has trimmed. That layer stays shared."""
    files = named_below(lock, inherited)
    if not files:
        return None
    packages = {file.name for file in files}
    spared = [_spared(parent, packages & parent.added_later) for parent in inherited]
    layer = _with_trim(layer, packages, spared)
    command = [*layer.command[: layer.command.index("dependencies")], "untrimmed"]
    return replace(layer, name=UNTRIMMED, command=command, downloads_from=UNTRIMMED)


def named_below(lock: Lock, inherited: Sequence[InheritedTrim]) -> list[LockedFile]:
    """The packages of the parent's own layer that a child names too."""
    if not lock.stacking:
        return []
    named = {name for parent in inherited for name in parent.added_later} - _projects(lock)
    return [file for file in lock.python_layers[0] if file.name in named]


def _projects(lock: Lock) -> set[str]:
    """Only the lock knows the name of a project that a device gives by its place."""
    return {project.file.name for project in lock.direct}


def _spared(parent: InheritedTrim, packages: Collection[str]) -> dict[str, Any]:
    return {"packages": sorted(packages), "drop": parent.drop, "skip_bytecode": parent.skip_bytecode}


def _trim(layer: Layer) -> dict[str, Any]:
    return dict(json.loads(cast(bytes, layer.files["trim.json"])))


def _with_trim(layer: Layer, unstripped: Collection[str], spared: list[dict[str, Any]]) -> Layer:
    trim = _trim(layer)
    trim["unstripped"] = sorted(unstripped) if trim["strip_symbols"] else []
    trim["spared"] = spared
    return replace(layer, files={**layer.files, "trim.json": json.dumps(trim).encode()})
