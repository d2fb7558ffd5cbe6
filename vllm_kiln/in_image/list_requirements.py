"""Print each Python package of the image with its version and what it requires, as JSON. None is imported."""

import json
import re
from importlib import metadata
from typing import Any


def normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", name)[0]).lower()


def packages() -> dict[str, Any]:
    found: dict[str, Any] = {}
    for distribution in metadata.distributions():
        fields: Any = distribution.metadata
        requirements = distribution.requires or []
        entry = {
            "version": distribution.version,
            "needs": [normalised(line) for line in requirements if "extra" not in line.partition(";")[2]],
            "can_use": [normalised(line) for line in requirements],
        }
        if fields["Name"]:
            found.setdefault(normalised(fields["Name"]), entry)
    return found


if __name__ == "__main__":
    print("\n" + json.dumps(packages()))
