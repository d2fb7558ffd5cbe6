"""The bootstrap, in a Python that has none of the tool's libraries."""

import os
import subprocess
import sys
from pathlib import Path

import vllm_kiln
from support.devices import CHECKOUT
from vllm_kiln import KilnError, UsageError


def test_what_is_exported_exists_and_the_bootstrap_can_import_the_package_with_no_library():
    assert all(isinstance(getattr(vllm_kiln, name), type) for name in vllm_kiln.__all__)
    assert issubclass(UsageError, KilnError)
    assert Path(vllm_kiln.__file__).with_name("py.typed").exists()
    subprocess.run([sys.executable, "-S", "-c", "import vllm_kiln.bootstrap"], cwd=CHECKOUT, check=True)


def test_the_bootstrap_reads_the_settings_with_no_library(tmp_path):
    (Path.home() / ".condarc").write_text("channel_alias: https://mirror.example/conda")
    (tmp_path / "uv.toml").write_text("[[index]]")
    code = "import sys; sys.modules['yaml'] = None; from vllm_kiln.bootstrap import run; run()"
    environment = {**os.environ, "PYTHONPATH": str(CHECKOUT)}
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True)
    assert done.returncode == os.EX_CONFIG
    assert b"each needs a url" in done.stderr
