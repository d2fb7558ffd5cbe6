"""Usage: install_dependencies.py PROTECTED_PATTERN..."""

import json
import sys

from installing import DOWNLOADS, HOME, finish, install, scratch_folder
from record_protected import record_protected

if __name__ == "__main__":
    if not (HOME / "protected.json").exists():  # A vendor's base was recorded as it was adopted.
        record_protected(sys.argv[1:], HOME / "protected.json")
    with scratch_folder() as scratch:
        install(sorted(DOWNLOADS.glob("packages/*")), scratch)
    finish("dependencies", json.loads((DOWNLOADS / "installed.json").read_text())["packages"])
