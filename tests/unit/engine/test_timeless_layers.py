import os
import py_compile
import subprocess
import sys
import tarfile

import pytest

from vllm_kiln import UsageError
from vllm_kiln.building.sealing import source_date
from vllm_kiln.engine.assembling import FILE_TIME, write_timeless


def sealed(folder, moment, *, edit="", latest=FILE_TIME):
    """The digest of a layer with a compiled module, a hard link and a whiteout, and where it is unpacked."""
    (tree := folder / "tree").mkdir(parents=True)
    (tree / "module.py").write_text("VALUE = 1\n")
    (tree / "data").write_text("data")
    os.link(tree / "data", tree / "link")
    (tree / ".wh.gone").touch()
    os.utime(tree / "module.py", (moment, moment))
    py_compile.compile(
        tree / "module.py", dfile="module.py", invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP
    )
    if edit:
        (tree / "module.py").write_text(edit)
    with tarfile.open(folder / "raw", "w") as raw:
        raw.add(tree, ".")
    digest = write_timeless(folder / "raw", folder / "layer", latest)
    (folder / "out").mkdir()
    subprocess.run(["tar", "-xf", folder / "layer", "-C", folder / "out"], check=True)
    return digest, folder / "out"


def imported(folder):
    command = [sys.executable, "-Bv", "-c", "import module; print(module.VALUE)"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return result.stdout.strip(), f"matches {folder}/module.py" in result.stderr


def test_the_time_of_a_build_leaves_no_trace_and_bytecode_stays_valid(tmp_path):
    (one, folder), (other, _) = sealed(tmp_path / "a", 1_790_000_000), sealed(tmp_path / "b", 1_790_000_500.5)
    assert one == other
    assert imported(folder) == ("1", True)
    assert (folder / "link").samefile(folder / "data")


def test_a_source_that_was_edited_after_it_was_compiled_is_read_again(tmp_path):
    assert imported(sealed(tmp_path, 1_790_000_000, edit="VALUE = 2\n")[1]) == ("2", False)


def test_an_early_source_date_bounds_the_files_and_keeps_the_bytecode(tmp_path):
    _, folder = sealed(tmp_path, 1_790_000_000, latest=1000)
    assert ((folder / "data").stat().st_mtime, imported(folder)) == (1000, ("1", True))


@pytest.mark.parametrize("text", ["yesterday", "-1", "1.5", "²", "9" * 13])
def test_a_bad_source_date_is_refused(text):
    with pytest.raises(UsageError, match="whole seconds"):
        source_date({"SOURCE_DATE_EPOCH": text})
