import random

from compile_bytecode import _batches
from layer_packing import REST, pack
from source_times import LATEST_TIME

from vllm_kiln.oci.tars import FILE_TIME


def install(site, name, size=1):
    """Return its files, with bytecode that its RECORD does not list."""
    paths = [
        site / name / "a.py",
        site / name / "__pycache__/a.cpython-312.pyc",
        site / f"{name}-1.dist-info/RECORD",
    ]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    with paths[0].open("wb") as file:
        file.truncate(size)
    paths[2].write_text(f"{name}/a.py,,\n{name}-1.dist-info/RECORD,,\n")
    return list(map(str, paths))


def test_a_large_package_has_its_own_layer_and_what_has_no_owner_comes_last(tmp_path):
    large = install(tmp_path, "large", 50_000_000)
    small = install(tmp_path, "small")
    layers = pack([*large, *small, str(tmp_path)], bins=4)
    assert list(layers.values()) == [sorted(large), sorted(small), [str(tmp_path)]]
    assert pack([*large, *small], bins=0) == {"large": sorted(large), REST: sorted(small)}


def test_a_package_that_comes_or_goes_changes_one_layer(tmp_path):
    chance = random.Random(5)
    packages = [install(tmp_path, f"package{number}") for number in range(40)]
    whole = pack([path for files in packages for path in files], bins=8)
    for gone in chance.sample(packages, 10):
        layers = pack([path for files in packages if files != gone for path in files], bins=8)
        assert sum(layers.get(name) != paths for name, paths in whole.items()) == 1


def test_one_packages_files_do_not_shift_the_batches_of_anothers_bytecode():
    others = [f"/lib/site-packages/z/{number}.py" for number in range(450)]
    assert list(_batches(["/lib/site-packages/a/new.py", *others]))[1:] == list(_batches(others))


def test_the_scripts_know_the_layer_writers_time():
    assert LATEST_TIME == FILE_TIME
