"""Which packages a device's children add after it has set patterns under `[trim]`."""

from collections.abc import Sequence
from dataclasses import dataclass

from vllm_kiln.devices.schema import Spec
from vllm_kiln.devices.values import package_name


@dataclass(frozen=True)
class InheritedTrim:
    """The patterns of one parent. Its author did not know the packages that were added later."""

    drop: tuple[str, ...]
    skip_bytecode: tuple[str, ...]
    listed: frozenset[str]
    """The packages that this parent, or one of its own parents, names."""
    added_later: frozenset[str]


def inherited_trims(specs: Sequence[Spec]) -> tuple[InheritedTrim, ...]:
    """`specs` are a device's own file, and then each parent's."""
    found = []
    for place, parent in enumerate(specs):
        children = specs[:place]
        # A pattern that a child repeats is that child's own.
        drop = [
            pattern
            for pattern in parent.trim.drop
            if not any(pattern in child.trim.drop for child in children)
        ]
        skip_bytecode = [
            pattern
            for pattern in parent.trim.skip_bytecode
            if not any(pattern in child.trim.skip_bytecode for child in children)
        ]
        added_later = _named_by(children)
        if added_later and (drop or skip_bytecode):
            listed = _named_by(specs[place:])
            found.append(InheritedTrim(tuple(drop), tuple(skip_bytecode), listed, added_later))
    return tuple(found)


def _named_by(specs: Sequence[Spec]) -> frozenset[str]:
    entries = [entry for spec in specs for entry in spec.python.packages]
    entries += [step.package for spec in specs for step in spec.steps if step.package]
    return frozenset(map(package_name, entries))
