"""Apply a hotfix's patches. The release's own plugin stays as it is.

Usage: install_hotfix.py ARGUMENTS_OF_THE_RUNTIME_PATCH_INSTALLER...
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    inputs = Path(__file__).parent
    python = [sys.executable, "-B", "-m"]
    for name in ("device.json", "lock.json"):
        shutil.copyfile(inputs / name, f"/opt/kiln/{name}")
    apply = [*python, "vllm_kiln_plugin.source_patches", "apply", str(inputs / "plan.json")]
    install = [*python, "vllm_kiln_plugin.runtime", "install", *sys.argv[1:]]
    for command in (apply, install):
        exit_code = subprocess.call(command, cwd=os.sep)
        if exit_code:
            sys.exit(exit_code)
