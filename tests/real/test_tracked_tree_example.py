import os
import shutil
import subprocess
import sys

import pytest

from support.devices import CHECKOUT, run_kiln, run_python
from support.engine import build

PACKAGE_FILES = """
import hashlib, importlib.util, pathlib
root = pathlib.Path(importlib.util.find_spec("vllm").origin).parent
for path in sorted(root.rglob("*")):
    if path.is_file() and path.suffix != ".pyc":
        print(path.relative_to(root), hashlib.sha256(path.read_bytes()).hexdigest())
"""


@pytest.mark.large
def test_tree_and_exported_diff_build_the_same_files_and_serve(images):
    shutil.copytree(
        CHECKOUT / "examples/tracked-tree",
        images.path,
        ignore=shutil.ignore_patterns("vllm"),
        dirs_exist_ok=True,
    )
    subprocess.run(
        [sys.executable, images.path / "prepare.py"],
        env={**os.environ, "PYTHONPATH": str(CHECKOUT)},
        check=True,
    )
    run_kiln(
        "patches",
        "export",
        "--images",
        images,
        "--device",
        "tracked",
        "--out",
        images.path / "released",
        "--check",
    )

    _, from_release = build(images, "released", "--locked", "--no-smoke")
    _, from_tree = build(images, "tracked", "--locked")
    assert from_tree["evidence"] == "cpu"
    files = [set(run_python(image["id"], PACKAGE_FILES).splitlines()) for image in (from_release, from_tree)]
    assert len(files[0]) > 1000
    assert files[0] ^ files[1] == set()
