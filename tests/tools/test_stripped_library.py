import importlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml._yaml

from vllm_kiln._util import paths

LIBRARY = Path(yaml._yaml.__file__)


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(paths.IN_IMAGE_SCRIPTS)
    return importlib.import_module


def test_a_stripped_library_is_smaller_and_still_loads(script, tmp_path):
    shutil.copytree(LIBRARY.parent, tmp_path / "yaml")
    library = tmp_path / "yaml" / LIBRARY.name
    cached = tmp_path / "installer-cache"
    cached.hardlink_to(library)
    script("strip_symbols").strip_files([str(library)])

    assert library.stat().st_size < LIBRARY.stat().st_size / 2
    assert library.stat().st_mode == LIBRARY.stat().st_mode
    assert cached.read_bytes() == LIBRARY.read_bytes()
    program = "import yaml; print(yaml._yaml.__file__, yaml.load('a: [1]', yaml.CSafeLoader))"
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed == f"{library} {{'a': [1]}}\n"

    once = library.read_bytes()
    script("strip_symbols").strip_files([str(library)])
    assert library.read_bytes() == once
