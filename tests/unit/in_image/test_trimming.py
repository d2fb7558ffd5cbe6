import importlib
from pathlib import Path

import pytest
import yaml._yaml
from compile_bytecode import available_memory, job_count

LIBRARY = Path(yaml._yaml.__file__)


@pytest.fixture
def script():
    return importlib.import_module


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
    file = tmp_path / "library.so"
    content = change(LIBRARY.read_bytes())
    file.write_bytes(content)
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
    assert [images.load(name).unstripped for name in ("cpu", "lean", "branch")] == [
        (),
        (),
        ("jinja2", "requests"),
    ]
    installed = ["requests", "urllib3", "jinja2", "markupsafe", "pydantic"]
    assert script("install_packages").with_requirements(["requests"], installed) == {"requests", "urllib3"}


def test_jobs_follow_the_containers_memory(tmp_path):
    for name, text in {
        "proc/meminfo": "MemAvailable: 64000000 kB\n",
        "sys/fs/cgroup/memory.max": "7000000000",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert job_count(3_000_000_000, 64, available_memory(tmp_path)) == 2
    assert job_count(3_000_000_000, 64, 1) == 1


@pytest.fixture
def packages(tmp_path, monkeypatch):
    """`mine` requires `helper`. Each of the three has a test module and a main module."""
    site = tmp_path / "site-packages"
    for name, requires in (("theirs", ""), ("mine", "Requires-Dist: helper\n"), ("helper", "")):
        files = [f"{name}/tests/data.py", f"{name}/main.py"]
        for file in files:
            (site / file).parent.mkdir(parents=True, exist_ok=True)
            (site / file).write_text("VALUE = 1\n")
        info = site / f"{name}-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n{requires}")
        (info / "RECORD").write_text("".join(f"{file},,\n" for file in files))
    monkeypatch.syspath_prepend(site)
    return site


PARENTS_PATTERNS = {"drop": ["*/tests/*"], "skip_bytecode": ["*/main.py"]}
TRIM = {**PARENTS_PATTERNS, "strip_symbols": False, "spared": [{"packages": ["mine"], **PARENTS_PATTERNS}]}


def owners(site, pattern):
    return {file.relative_to(site).parts[0] for file in site.rglob(pattern)}


def test_an_inherited_pattern_spares_an_added_package_and_what_it_requires(script, packages):
    script("install_packages").trim_packages(["theirs", "mine", "helper"], TRIM)
    assert owners(packages, "data.py") == {"mine", "helper"}
    assert owners(packages, "main.*.pyc") == {"mine", "helper"}


def test_a_devices_own_pattern_trims_its_own_package(script, packages):
    trim = TRIM | {"drop": ["*/tests/*", "mine/tests/*"]}
    script("install_packages").trim_packages(["theirs", "mine", "helper"], trim)
    assert owners(packages, "data.py") == {"helper"}


def test_only_a_package_that_lost_something_is_installed_again(script, packages):
    is_trimmed = script("install_packages").is_trimmed_by_a_parent
    patterns = {"drop": ["mine/tests/*"], "skip_bytecode": []}
    trim = {**patterns, "spared": [{"packages": ["mine", "theirs"], **patterns}]}
    assert is_trimmed("mine", trim)
    assert not is_trimmed("theirs", trim)
