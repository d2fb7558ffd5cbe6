"""NVIDIA's wheels in their real layout, with g++ in the place of nvcc, and the script of `cuda` that links them."""

import os
import subprocess

from vllm_kiln._util.paths import BUILT_IN_DEVICES

NVCC = """#!/bin/bash
[ "$1" = --version ] && exec echo "Cuda compilation tools, release {release}, V{release}.88"
top=$(dirname "$0")/..
sed 's/<<<.*>>>//' kernel.cu | g++ -x c++ - -fPIC -I"$top/include" -include cuda_runtime_api.h -c -o kernel.o
"""
HEADERS = {
    "cuda.h": 'extern "C" int cuInit(unsigned flags);\n',
    "cuda_runtime_api.h": "#define CUDART_VERSION  13000\n#define __global__\nstruct { int x; } threadIdx;\n",
    "cuda/std/version": "",
}


def install_wheels(folder, nvcc_release="13.0"):
    wheels = folder / "packages/nvidia/cu13"
    files = {f"include/{name}": text for name, text in HEADERS.items()}
    files["bin/nvcc"] = NVCC.format(release=nvcc_release)
    files["lib/libcudart.so.13"] = "/* The linker takes this for an empty script. */"
    for name, text in files.items():
        (wheels / name).parent.mkdir(parents=True, exist_ok=True)
        (wheels / name).write_text(text)
    (wheels / "bin/nvcc").chmod(0o755)


def link_toolkit(folder):
    """Runs the script with a Python whose packages are those in the folder."""
    python = folder / "programs/python"
    python.parent.mkdir()
    python.write_text(f"#!/bin/sh\necho '{folder}/packages'\n")
    python.chmod(0o755)
    command = ["bash", BUILT_IN_DEVICES / "cuda/link-toolkit.sh", folder / "cuda"]
    return subprocess.run(
        command, env={"PATH": f"{python.parent}:{os.defpath}"}, capture_output=True, text=True
    )


def linked_toolkit(folder):
    install_wheels(folder)
    result = link_toolkit(folder)
    assert result.returncode == 0, result.stderr
    return folder / "cuda"
