"""Record the protected packages that the device itself installed, then run a command.

Usage: protect_additions.py REPLACED_PACKAGE PROTECTED_PATTERN... -- COMMAND...
"""

import json
import os
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from probe_base import installed_packages
from record_protected import record_protected

RECORD = Path("/opt/kiln/protected.json")

if __name__ == "__main__":
    end = sys.argv.index("--")
    replaced, *patterns = sys.argv[1:end]
    kept = json.loads(RECORD.read_text())["packages"]
    kept.pop(replaced, None)
    protected = (name for name in installed_packages() if any(fnmatchcase(name, p) for p in patterns))
    record_protected([name for name in protected if name not in kept], RECORD)
    added = json.loads(RECORD.read_text())["packages"]
    RECORD.write_text(json.dumps({"format": 1, "packages": {**added, **kept}}, sort_keys=True))
    os.execvp(sys.argv[end + 1], sys.argv[end + 1 :])
