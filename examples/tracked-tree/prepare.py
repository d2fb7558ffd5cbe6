"""Make the tree that a team would keep in git: vLLM 0.18.1, with the scheduler fix edited in.

Run it with the tool's Python, from the checkout: `.venv/bin/python -m examples.tracked-tree.prepare`.
"""

import os
import subprocess
import sys
from pathlib import Path

from vllm_kiln._util.paths import BUILT_IN_PATCHES
from vllm_kiln._util.progress import Progress
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.locking.lock_file import read_lock
from vllm_kiln.site.site import open_site

EXAMPLE = Path(__file__).parent
tree = EXAMPLE / "vllm"
if tree.exists():
    sys.exit(f"{tree} exists. Remove it to start again.")

release = read_lock(EXAMPLE / "released/linux-amd64.lock").vllm
assert release is not None
packages = Packages(open_site(os.environ, Progress()))
packages.fetch([release])
tree.mkdir()
for command in (
    [
        "tar",
        "--extract",
        "--strip-components=1",
        f"--file={packages.path(release.sha256)}",
        "--no-same-owner",
    ],
    ["git", "init", "--quiet"],
    ["git", "add", "--force", "."],
    ["git", "apply", str(BUILT_IN_PATCHES / "kv-transfer-abort.patch")],
):
    subprocess.run(command, cwd=tree, check=True)
print(f"{tree} is ready. `git diff` in it shows the edit.")
