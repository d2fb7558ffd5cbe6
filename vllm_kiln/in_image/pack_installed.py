"""Runs inside someone's image: `TAR PACKAGE...` packs the packages' text and prints their versions.

It imports none of them, and needs only the standard library.
"""

import json
import os
import re
import sys
import tarfile
from importlib import metadata, util

_NOT_TEXT = re.compile(r".*\.(so(\.\d+)*|a|o|pyc|h|hpp|cuh|cubin|bin)")
_LARGEST_TEXT = 4 << 20


def version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        can_search = hasattr(metadata, "packages_distributions")  # New in Python 3.10.
        providers = metadata.packages_distributions().get(package) if can_search else None
        return metadata.version(providers[0]) if providers else ""


def pack(package: str, tar: tarfile.TarFile) -> bool:
    """Return whether the package is installed."""
    spec = util.find_spec(package)
    if not spec or not spec.submodule_search_locations:
        return False
    root = next(iter(spec.submodule_search_locations))
    for folder, _, names in os.walk(root):
        for name in names:
            path = os.path.join(folder, name)
            if is_readable_text(path):
                tar.add(path, f"{package}/{os.path.relpath(path, root)}")
    return True


def is_readable_text(path: str) -> bool:
    if _NOT_TEXT.fullmatch(os.path.basename(path)) or not os.access(path, os.R_OK):
        return False
    return path.endswith(".py") or os.path.getsize(path) < _LARGEST_TEXT


if __name__ == "__main__":
    # A checkout in the working folder is not the installed package.
    sys.path = [folder for folder in sys.path if folder]
    with tarfile.open(sys.argv[1], "w", format=tarfile.GNU_FORMAT, dereference=True) as archive:
        found = [name for name in sys.argv[2:] if pack(name, archive)]
    print("\n" + json.dumps({name: version_of(name) for name in found}))
