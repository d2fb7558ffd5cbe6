"""Settle the layers whose number or place only the lock can tell."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from vllm_kiln.devices.trimming import InheritedTrim
from vllm_kiln.locking.lock_file import Lock, ModelFile
from vllm_kiln.planning.layers import (
    MODEL,
    PACKAGES,
    TEAM_SYSTEM,
    Layer,
    package_layer_names,
    system_layer_names,
)
from vllm_kiln.planning.team_files import MODEL_FOLDER
from vllm_kiln.planning.trimming import lowest_layer, restoring_layer, upper_layer

LAYER_LIMIT = 10_000_000_000
"""GitHub's registry takes no larger layer."""
_USUAL_LAYER = 5_000_000_000
# An image may have 127 layers in all.
_MOST_MODEL_LAYERS = 80


def stacked(layers: Sequence[Layer], lock: Lock, inherited: Sequence[InheritedTrim]) -> list[Layer]:
    names = [layer.name for layer in layers]
    builds_sources = any(not file.file.endswith(".whl") for file in lock.python)
    if {PACKAGES, TEAM_SYSTEM} <= set(names) and builds_sources and not lock.stacking:
        # The team's packages are among the dependencies, and one may need its compiler.
        layers = list(layers)
        layers.insert(names.index("dependencies"), layers.pop(names.index(TEAM_SYSTEM)))
    return [settled for layer in layers for settled in _settled(layer, lock, inherited)]


def _settled(layer: Layer, lock: Lock, inherited: Sequence[InheritedTrim]) -> Iterator[Layer]:
    if layer.name == PACKAGES:
        if restoring := restoring_layer(layer, lock, inherited):
            yield restoring
        for name, added in zip(package_layer_names(lock), lock.python_layers[1:], strict=True):
            kept = upper_layer(layer, {file.name for file in added}, lock, inherited)
            yield replace(kept, name=name, downloads_from=name)
    elif layer.name == MODEL:
        for number, files in enumerate(model_groups(lock.model.files if lock.model else []), 1):
            name = f"{MODEL}-{number}"
            yield Layer(name, model_files=files, before=f"COPY {name} {MODEL_FOLDER}\n")
    elif layer.name == "dependencies":
        yield lowest_layer(layer, lock, inherited)
    elif (
        layer.system
        and lock.system
        and list(layer.system) in (lists := [it.wanted for it in lock.system.layers])
    ):
        name = system_layer_names(lock)[lists.index(list(layer.system))]
        yield replace(layer, downloads_from=name, needs_network=False, reads_site=False)
    else:
        yield layer


def model_groups(files: Sequence[ModelFile]) -> list[list[ModelFile]]:
    """A file cannot be split, so one above the limit is alone in its layer."""
    large = sum(file.size > _USUAL_LAYER / 4 for file in files)
    most = LAYER_LIMIT * 0.99 if large > _MOST_MODEL_LAYERS else _USUAL_LAYER
    groups: list[list[ModelFile]] = []
    for file in files:
        if groups and sum(it.size for it in groups[-1]) + file.size <= most:
            groups[-1].append(file)
        else:
            groups.append([file])
    return groups
