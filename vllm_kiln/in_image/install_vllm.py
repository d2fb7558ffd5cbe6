"""Usage: install_vllm.py VERSION"""

import shutil
import sys
from importlib import metadata
from pathlib import Path

from installing import DOWNLOADS, finish, install, scratch_folder, trim_settings

if __name__ == "__main__":
    version = sys.argv[1]
    # vLLM asks git for its version, and a release or a tagless clone has no answer.
    pinned = dict.fromkeys(("VLLM_VERSION_OVERRIDE", "SETUPTOOLS_SCM_PRETEND_VERSION"), version)
    with scratch_folder() as scratch:
        tools = f"{scratch}/build-packages"
        install(sorted(DOWNLOADS.glob("build-packages/*")), scratch, f"--target={tools}")
        (source,) = (*DOWNLOADS.glob("packages/*"), *DOWNLOADS.parent.glob("source/*"))
        if source.is_dir():  # A build writes into its tree.
            source = Path(shutil.copytree(source, f"{scratch}/vllm"))
        install([source], scratch, PYTHONPATH=tools, **pinned)
    finish("vllm", {"vllm": metadata.version("vllm")}, trim_settings()["skip_bytecode"])
