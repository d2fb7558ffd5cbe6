"""Apply a hotfix's patches. The release's own plugin stays as it is.

Usage: install_hotfix.py ARGUMENTS_OF_THE_RUNTIME_PATCH_INSTALLER...
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    inputs, python = Path(__file__).parent, [sys.executable, "-B", "-m"]
    for name in ("device.json", "lock.json"):
        shutil.copyfile(inputs / name, f"/opt/kiln/{name}")
    apply = [*python, "vllm_kiln_plugin.source_patches", "apply", str(inputs / "plan.json")]
    sys.exit(
        subprocess.call(apply, cwd=os.sep)
        or subprocess.call([*python, "vllm_kiln_plugin.runtime", "install", *sys.argv[1:]], cwd=os.sep)
    )
