"""Print what a base image holds, as JSON. It imports none of it, so no driver or card is needed."""

import json
import os
import platform
import re
from importlib import metadata
from typing import Dict  # noqa: UP035  An old Python must get far enough to be refused by name.


def normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def installed_packages() -> Dict[str, str]:  # noqa: UP006
    found: Dict[str, str] = {}  # noqa: UP006
    for distribution in metadata.distributions():
        if distribution.metadata["Name"]:
            found.setdefault(normalised(distribution.metadata["Name"]), distribution.version)
    found.pop("vllm-kiln-plugin", None)
    return dict(sorted(found.items()))


if __name__ == "__main__":
    facts = {
        "python": platform.python_version().rstrip("+"),
        "glibc": platform.libc_ver()[1],
        "packages": installed_packages(),
        "environment": dict(os.environ),
    }
    print("\n" + json.dumps(facts))
