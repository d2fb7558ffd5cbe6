#!/bin/sh
# Install the locked conda packages as /opt/conda. They are trimmed and compiled in /scratch, which is fast.
set -eu
prefix=/scratch/conda
MAMBA_ROOT_PREFIX=/scratch/mamba HOME=/scratch /inputs/downloads/micromamba create \
    --yes --quiet --offline --no-rc --no-pyc \
    --prefix $prefix --relocate-prefix /opt/conda --file /inputs/downloads/explicit.txt
cd $prefix
rm -rf /scratch/mamba conda-meta/history lib/terminfo share/doc share/info share/man share/terminfo
[ "${1:-}" = --keep-headers ] || rm -rf include lib/python3.??/site-packages/torch/include
# Not every package can lose its tests: numpy.testing imports from numpy's.
find lib/python3.??/site-packages -type d -name tests \( -path '*/sympy/*' -o -path '*/networkx/*' \) \
    -prune -exec rm -rf {} +
find . \( -name '*.a' -o -name '*.pyc' \) -delete
bin/python -B /inputs/compile_bytecode.py lib/python3.??
cd /
mv $prefix /opt/conda
install -D --mode=644 /inputs/downloads/installed.json /opt/kiln/installed/base.json
