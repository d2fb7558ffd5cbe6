"""Compile vLLM's CPU kernels with its own CMake files, and leave only the libraries, where vLLM will be.

Usage: compile_kernels.py avx2|avx512|amx...
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from compile_bytecode import jobs_here
from install_packages import BYTES_PER_COMPILER, DOWNLOADS, INPUTS, install

TARGETS = {"avx2": "_C_AVX2", "avx512": "_C_AVX512", "amx": "_C"}


def run(*command: object, folder: Path) -> None:
    exit_code = subprocess.call(list(map(str, command)), cwd=folder, stdin=subprocess.DEVNULL)
    if exit_code:
        sys.exit(f"{command[0]} ended with exit code {exit_code}.")


def unpack_and_patch(scratch: Path) -> Path:
    (source,) = (*DOWNLOADS.glob("packages/*"), *INPUTS.glob("source/*"))
    if source.is_dir():
        shutil.copytree(source, scratch / "source/vllm")
    else:
        shutil.unpack_archive(source, scratch / "source")
    tree = next((scratch / "source").glob("*/CMakeLists.txt")).parent
    for patch in sorted(INPUTS.glob("patches/*")):
        print(f"Applying {patch.name[3:]} of kernels.patches", flush=True)
        run("patch", "--batch", "--forward", "--fuzz=0", "--strip=1", f"--input={patch}", folder=tree)
    return tree


def compile_kernels(targets: list[str], scratch: Path) -> None:
    tools = scratch / "tools"
    libraries = Path(sys.prefix, "lib")
    install(DOWNLOADS.glob("build-packages/*"), str(scratch), f"--target={tools}")
    os.environ.update(
        PATH=f"{tools}/bin:{os.environ['PATH']}", PYTHONPATH=str(tools), PYTHONDONTWRITEBYTECODE="1"
    )
    os.environ.update(HOME=str(scratch), TMPDIR=str(scratch), LIBRARY_PATH=str(libraries))
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_PREFIX_PATH": sys.prefix,
        # These files insist on a static library that the base has dropped. CMake finds protobuf without them.
        "CMAKE_IGNORE_PATH": libraries / "cmake/protobuf",
        "CMAKE_INSTALL_RPATH": libraries,
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_PYTHON_EXECUTABLE": sys.executable,
    }
    openmp = libraries / "libgomp.so.1"  # The one that PyTorch uses, which CMake does not find.
    if openmp.exists():
        settings["OPEN_MP"] = openmp
    options = [f"-D{name}={value}" for name, value in settings.items()]
    source = unpack_and_patch(scratch)
    run("cmake", "-GNinja", "-S", source, "-B", "build", *options, folder=scratch)
    jobs = jobs_here(BYTES_PER_COMPILER)
    print(f"Compiling {', '.join(targets)} with {jobs} jobs", flush=True)
    run("cmake", "--build", "build", f"--parallel={jobs}", "--target", *targets, folder=scratch)
    for target in targets:
        where = ("--prefix", sysconfig.get_path("platlib"), "--component", target)
        run("cmake", "--install", "build", "--strip", *where, folder=scratch)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        compile_kernels([TARGETS[name] for name in sys.argv[1:]], Path(folder))
