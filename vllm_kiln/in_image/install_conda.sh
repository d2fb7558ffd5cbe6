#!/bin/sh
# Install the locked conda packages as /opt/conda. They are trimmed and compiled in /scratch, which is fast.
set -eu
prefix=/scratch/conda
MAMBA_ROOT_PREFIX=/scratch/mamba HOME=/scratch /kiln-downloads/micromamba create \
    --yes --quiet --offline --no-rc --no-pyc \
    --prefix $prefix --relocate-prefix /opt/conda --file /kiln-downloads/explicit.txt
cd $prefix
rm -rf /scratch/mamba conda-meta/history lib/terminfo share/doc share/info share/man share/terminfo \
    bin/idle3* lib/*.so.bak lib/python3.??/idlelib lib/python3.??/turtledemo
[ "${1:-}" = --keep-headers ] || rm -rf include lib/python3.??/site-packages/torch/include \
    bin/protoc* lib/libprotoc.*
# The folders stay, with their helpers: numpy.testing imports from numpy's.
find lib/python3.??/site-packages \( -path '*/tests/*test_*.py' -o -path '*/tests/data/*' \) -delete
find . \( -name '*.a' -o -name '*.pyc' \) -delete
bin/python -B /inputs/strip_symbols.py bin lib
# No server imports these. They still work, and are compiled as they load.
bin/python -B /inputs/compile_bytecode.py lib/python3.?? '*/tests/*' '*/benchmarks/*' 'pip/*' 'numpy/f2py/*' \
    'sympy/physics/*' 'sympy/stats/*' 'sympy/combinatorics/*' 'torch/testing/_internal/*' 'torch/onnx/_internal/*' \
    'torch/_vendor/quack/*' 'torch/distributed/checkpoint/*' 'torch/distributed/pipelining/*' \
    'torch/ao/ns/*' 'torch/ao/pruning/*' 'torch/utils/benchmark/*' 'sympy/vector/*' 'sympy/parsing/*/*' \
    '*/lib2to3/*' '*/tkinter/*' '*/pydoc_data/*' '*/test/*'
cd /
mv $prefix /opt/conda
install -D --mode=644 /kiln-downloads/installed.json /opt/kiln/installed/base.json
