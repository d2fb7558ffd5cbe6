"""Try the CUDA toolkit as FlashInfer uses it. That needs no GPU and no driver."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .image import Image, Verdict

_NVCC_WHEEL = "nvidia-cuda-nvcc"
_SECONDS = 300
_REMEDY = (
    "set CUDA_HOME under [env] to a whole toolkit, or give NVIDIA's compiler wheels the runtime's version"
)
# It needs the driver's library, the runtime, and CCCL, which refuses a compiler of another version.
_KERNEL = """
#include <cuda.h>
#include <cuda/std/version>
__global__ void fill(int* numbers) { numbers[threadIdx.x] = 1; }
void launch(int* numbers) { cuInit(0); fill<<<1, 1>>>(numbers); }
"""


def runs_on_gpus(image: Image) -> bool:
    return bool(image.spec.get("hardware", {}).get("gpus")) and not image.spec["serve"].get("portable")


def find_nvcc(image: Image) -> str | None:
    """FlashInfer and DeepGEMM look no further. The copy in NVIDIA's wheel is in none of these places."""
    home = _named_home(image)
    if home:
        folders = [os.path.join(home, "bin")]
    else:
        folders = [image.environment.get("PATH", ""), str(image.root / "usr/local/cuda/bin")]
    return shutil.which("nvcc", path=os.pathsep.join(filter(None, folders)))


def try_toolkit(image: Image) -> Verdict:
    if not runs_on_gpus(image):
        return Verdict("skipped", "the image is not for NVIDIA's GPUs")
    nvcc = find_nvcc(image)
    if nvcc is None:
        if _named_home(image) and _NVCC_WHEEL in image.installed:
            return _broken(f"{_named_home(image)} has no bin/nvcc")
        return Verdict("skipped", "the image has no CUDA toolkit")

    libraries = Path(nvcc).parents[1] / "lib64"
    linker = shlex.split(image.environment.get("CXX") or "c++")
    compiling = [nvcc, "-std=c++17", "-Xcompiler=-fPIC", "-c", "kernel.cu", "-o", "kernel.o"]
    linking = [*linker, "kernel.o", "-shared", "-Wl,--no-undefined", "-o", "kernel.so"]
    linking += [f"-L{libraries}", f"-L{libraries}/stubs", "-lcudart", "-lcuda"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cu").write_text(_KERNEL)
        if error := _error_of(compiling, folder, image):
            return _broken(f"{nvcc} cannot compile a kernel ({error})")
        if error := _error_of(linking, folder, image):
            return _broken(f"a kernel cannot be linked with {libraries} ({error})")
    return Verdict("passed", f"{nvcc} compiled a kernel, and it was linked")


def _named_home(image: Image) -> str:
    return image.environment.get("CUDA_HOME") or image.environment.get("CUDA_PATH") or ""


def _broken(problem: str) -> Verdict:
    return Verdict("failed", f"the CUDA toolkit is broken: {problem}: {_REMEDY}")


def _error_of(command: Sequence[str], folder: str, image: Image) -> str:
    """The line that says why the command failed, or nothing if it succeeded."""
    try:
        result = subprocess.run(
            command,
            cwd=folder,
            env=image.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    if result.returncode == 0:
        return ""
    lines = result.stdout.strip().splitlines()
    # The linker's first line names the cause, and its last only says that it failed.
    causes = [line for line in lines if "error" in line and not line.startswith("collect2")]
    return next(iter(causes or lines), f"exit code {result.returncode}").strip()
