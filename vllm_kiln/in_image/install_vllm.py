"""Usage: install_vllm.py VERSION"""

import sys

from installing import DOWNLOADS, finish, install, scratch_folder

if __name__ == "__main__":
    version = sys.argv[1]
    # vLLM asks git for its version, and a release or a tagless clone has no answer.
    pinned = dict.fromkeys(("VLLM_VERSION_OVERRIDE", "SETUPTOOLS_SCM_PRETEND_VERSION"), version)
    with scratch_folder() as scratch:
        tools = f"{scratch}/build-packages"
        install(sorted(DOWNLOADS.glob("build-packages/*")), scratch, f"--target={tools}")
        install(sorted(DOWNLOADS.glob("packages/*")), scratch, PYTHONPATH=tools, **pinned)
    finish("vllm", {"vllm": version})
