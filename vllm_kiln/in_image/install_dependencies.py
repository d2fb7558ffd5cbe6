"""Usage: install_dependencies.py PROTECTED_PATTERN..."""

import json
import os
import sys
from contextlib import suppress

from compile_bytecode import matches
from installing import DOWNLOADS, HOME, finish, install, installed_files, scratch_folder, trim_settings
from record_protected import record_protected
from strip_symbols import strip_files

if __name__ == "__main__":
    if not (HOME / "protected.json").exists():  # A vendor's base was recorded as it was adopted.
        record_protected(sys.argv[1:], HOME / "protected.json")
    with scratch_folder() as scratch:
        install(sorted(DOWNLOADS.glob("packages/*")), scratch)
    packages = json.loads((DOWNLOADS / "installed.json").read_text())["packages"]
    trim = trim_settings()
    files = set(installed_files(packages))
    dropped = {path for path in files if matches(path, trim["drop"])}
    for path in dropped:
        os.remove(path)
        with suppress(OSError):  # Python would import an empty folder as a package.
            os.removedirs(os.path.dirname(path))
    if trim["strip_symbols"]:
        strip_files(files - dropped)
    finish("dependencies", packages, trim["skip_bytecode"])
