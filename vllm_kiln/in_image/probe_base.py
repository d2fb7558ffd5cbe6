"""Print a base image's Python version, glibc version, packages and environment, as JSON.

None of the packages is imported, so no driver or accelerator is needed.
"""

import importlib.util
import json
import os
import platform
import re
import runpy
from importlib import metadata
from typing import Dict  # noqa: UP035  A Python that is too old must still report its version.


def normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def installed_packages() -> Dict[str, str]:  # noqa: UP006
    found: Dict[str, str] = {}  # noqa: UP006
    for distribution in metadata.distributions():
        if distribution.metadata["Name"]:
            found.setdefault(normalised(distribution.metadata["Name"]), distribution.version)
    found.pop("vllm-kiln-plugin", None)
    if "vllm" not in found:
        version = version_in_sources()
        if version:
            found["vllm"] = version
    return dict(sorted(found.items()))


def version_in_sources() -> str:
    """Some vendors ship vLLM in a distribution with a name and a version of their own."""
    spec = importlib.util.find_spec("vllm")
    if not spec or not spec.origin:
        return ""
    file = os.path.join(os.path.dirname(spec.origin), "_version.py")
    if not os.path.isfile(file):
        return ""
    return str(runpy.run_path(file).get("__version__", ""))


if __name__ == "__main__":
    facts = {
        "python": platform.python_version().rstrip("+"),
        "glibc": platform.libc_ver()[1],
        "packages": installed_packages(),
        "environment": dict(os.environ),
    }
    print("\n" + json.dumps(facts))
