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
    (cached := tmp_path / "installer-cache").hardlink_to(library)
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


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda elf: elf + b"a signature", id="signed"),
        pytest.param(lambda elf: elf[:18] + (190).to_bytes(2, "little") + elf[20:], id="for a card"),
        pytest.param(lambda elf: elf[: len(elf) // 2], id="cut short"),
        pytest.param(lambda elf: elf[:20], id="only a header's start"),
        pytest.param(lambda elf: b"GROUP ( libc.so.6 )\n", id="a linker script"),
    ],
)
def test_what_is_no_plain_library_is_left_alone(script, tmp_path, change):
    (file := tmp_path / "library.so").write_bytes(content := change(LIBRARY.read_bytes()))
    script("strip_symbols").strip_files([str(file)])
    assert file.read_bytes() == content


def test_the_last_pattern_that_fits_decides_what_is_compiled(script, tmp_path):
    site = tmp_path / "site-packages"
    names = [
        "big/models/auto/main.py",
        "big/models/rare/deep/model.py",
        "big/core.py",
        "mine/big/models/x.py",
    ]
    for name in names:
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text("VALUE = 1\n")
    patterns = ["big/models/*", "!big/models/auto/*"]
    script("compile_bytecode").compile_files((str(site / name) for name in names), patterns)
    assert {file.name.partition(".")[0] for file in site.rglob("*.pyc")} == {"main", "core", "x"}


def test_what_a_child_adds_is_not_stripped_nor_is_what_it_requires(script, images):
    images.add("team", 'extends = "cpu"\npython.packages = ["Requests>=2"]')
    images.add("branch", 'extends = "team"\npython.packages = ["jinja2"]')
    images.add("lean", 'extends = "team"\ntrim.strip_symbols = true')
    assert [images.load(it).unstripped for it in ("cpu", "lean", "branch")] == [
        (),
        (),
        ("jinja2", "requests"),
    ]
    installed = ["requests", "urllib3", "jinja2", "markupsafe", "pydantic"]
    assert script("install_packages").with_requirements(["requests"], installed) == {"requests", "urllib3"}
