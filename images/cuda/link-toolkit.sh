#!/bin/bash
# NVIDIA's wheels contain a CUDA toolkit, but not in the layout that FlashInfer, DeepGEMM and PyTorch compile with.
set -euo pipefail
shopt -s nullglob

toolkit=${1:-/usr/local/cuda}
packages=$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
compilers=("$packages"/nvidia/cu*/bin/nvcc)

# A base or an install step may bring a whole toolkit, and the wheels of CUDA 12 have no nvcc.
if [ -e "$toolkit/bin/nvcc" ] || [ ${#compilers[@]} = 0 ]; then
    exit 0
fi
wheels=${compilers[-1]%/bin/nvcc}
if [ ! -e "$wheels/include/cuda_runtime_api.h" ]; then
    exit 0 # PyTorch is for another generation of CUDA, or for none. The audit says what is then missing.
fi

# CUDA's headers refuse a compiler of another version, and some releases of vLLM leave that version open.
number=$(awk '$1 == "#define" && $2 == "CUDART_VERSION" { print $3 }' "$wheels/include/cuda_runtime_api.h")
version=$((number / 1000)).$((number % 1000 / 10))
if [[ $("$wheels/bin/nvcc" --version) != *"release $version,"* ]]; then
    constraints=$(printf "\"nvidia-%s==$version.*\", " cuda-nvcc cuda-crt cuda-cccl nvvm)
    echo "The locked nvcc does not fit PyTorch's CUDA $version. Add this under [python], and run \`lock\`:" >&2
    echo "constraints = [${constraints%, }]" >&2
    exit 1
fi

# What a base already has there stays.
link() {
    [ -e "$2" ] || [ -L "$2" ] || ln -s "$1" "$2"
}

mkdir -p "$toolkit/bin" "$toolkit/lib64/stubs"
link "$wheels/include" "$toolkit/include"
link "$wheels/nvvm" "$toolkit/nvvm"
link lib64 "$toolkit/lib"
for program in "$wheels"/bin/* "$packages"/triton/backends/nvidia/bin/{cuobjdump,nvdisasm}*; do
    link "$program" "$toolkit/bin/${program##*/}"
done
for library in "$wheels"/lib/lib*; do
    name=${library##*/}
    link "$library" "$toolkit/lib64/$name"
    link "$name" "$toolkit/lib64/${name/.so.*/.so}" # The name that the linker's -l looks for.
done

# Kernels link with -lcuda, and no wheel has the stub for that. It must define the driver's functions, or the linker
# drops the dependency. It is never loaded: a kernel asks for libcuda.so.1, which the host mounts.
stub=$toolkit/lib64/stubs/libcuda.so
if [ ! -e "$stub" ]; then
    grep -oE '\bcu[A-Z]\w+' "$wheels/include/cuda.h" | LC_ALL=C sort -u | sed 's/.*/void &(void) {}/' |
        cc -x c - -shared -fPIC -s -Wl,-soname,libcuda.so.1 -o "$stub"
fi
