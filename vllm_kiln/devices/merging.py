"""Lay a device file over its parent."""

from __future__ import annotations

from typing import Any, TypeVar

from vllm_kiln.devices.schema import Adds, Table
from vllm_kiln.errors import suggestion

AnyTable = TypeVar("AnyTable", bound=Table)


def merge(parent: AnyTable, child: AnyTable, problems: list[str], prefix: str = "") -> AnyTable:
    """Tables merge key by key, lists marked `Adds` grow, and anything else replaces."""
    changes: dict[str, Any] = {}
    for name, field in type(child).model_fields.items():
        inherited, own = getattr(parent, name), getattr(child, name)
        if adds := next((mark for mark in field.metadata if isinstance(mark, Adds)), None):
            entries = {adds.identity(entry): entry for entry in inherited}
            for removed in getattr(child, adds.removed_by, []):
                if entries.pop(adds.identity(removed), None) is None:
                    hint = suggestion(removed, entries)
                    problems.append(f"{prefix}{adds.removed_by}: {removed!r} is not inherited.{hint}")
            replaced = {adds.identity(entry) for entry in own}
            kept = [entry for entry in inherited if adds.identity(entry) in entries.keys() - replaced]
            changes[name] = kept + list(dict.fromkeys(own))
        elif name not in child.model_fields_set:
            continue
        elif isinstance(own, Table) and isinstance(field.default, Table):
            changes[name] = merge(inherited, own, problems, f"{prefix}{name}.")
        else:
            changes[name] = {**inherited, **own} if isinstance(own, dict) else own
    return parent.model_copy(update=changes)
