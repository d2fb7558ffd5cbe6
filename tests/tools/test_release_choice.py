"""What `vllm.version` alone decides, with real uv and rattler."""

import json
import tarfile

import pytest

from support.made_up_eras import release
from support.mirror import tarball, vllm_tree, wheel
from support.site import this_site
from vllm_kiln.building.downloads import write_downloads
from vllm_kiln.downloads.packages import Packages
from vllm_kiln.locking.lock_file import read_lock
from vllm_kiln.planning.download_layout import download_layout

DEVICE = 'base.conda = ["python", "pytorch"]\nvllm.version = "1.0"\n'
MOVED = "vllm._cpu_ops:post_update_cpu is missing"


@pytest.fixture
def publish(site_mirror, conda_solved_once):
    for version in ("3.11.0", "3.12.0", "3.13.0"):
        site_mirror.publish_conda("python", version)
    for version in ("2.8.0", "2.10.0", "2.13.0"):
        site_mirror.publish_conda("pytorch", version, holds="torch")
    site_mirror.publish_conda("micromamba", "2.0.0")
    for name in ("web", "jinja2", "grpcio_tools", "nvidia_stuff"):
        site_mirror.publish(wheel(name, "1"))
    site_mirror.publish(wheel("uv", "0.13.0"))

    def publish_vllm(torch="2.10.0", python=">=3.10", more=()):
        files = vllm_tree(["web"]) | dict(more)
        files["requirements/cpu.txt"] = f"-r common.txt\ntorch=={torch}+cpu; platform_machine == 'x86_64'\n"
        files["requirements/cuda.txt"] = "-r common.txt\nnvidia-stuff\ntorch\n"
        tools = ["cmake", "torch", "jinja2", "grpcio-tools"]
        files["pyproject.toml"] = f"build-system.requires = {tools}\nproject.requires-python = '{python}'\n"
        archive = tarball({f"vllm-1.0/{name}": text for name, text in files.items()}, "gz")
        site_mirror.publish(("vllm-1.0.tar.gz", archive))

    return publish_vllm


@pytest.fixture
def run(kiln, images):
    return lambda *words: kiln(*words, "--images", images, "--device=d", "--platform=amd64")


def lock_of(images):
    return read_lock(images.path / "d/linux-amd64.lock")


@pytest.mark.parametrize(
    ("asked", "pythons", "torch", "python"),
    [("2.10.0", ">=3.10", "2.10.0", "3.12.0"), ("2.12.1", "<3.12", "2.13.0", "3.11.0")],
)
def test_a_release_gets_its_python_and_the_nearest_torch(publish, run, images, asked, pythons, torch, python):
    publish(asked, pythons)
    images.add("d", DEVICE)
    outcome = run("lock")
    pair = {"asked": asked, "installed": torch}
    assert lock_of(images).torch == pair
    assert lock_of(images).base.python == python
    assert (f"asks for torch {asked}. d gets {torch}" in outcome.err) == (asked != torch)
    assert [file.name for file in lock_of(images).vllm_build] == ["jinja2"]


def test_kernels_are_not_compiled_against_another_torch_unless_it_is_pinned(publish, run, images):
    publish("2.14.0")
    kernels = 'kernels.instruction_sets = ["avx2"]\nbase.keep_headers = true\nsystem.apt = ["g++"]\n'
    images.add("d", DEVICE + kernels)
    outcome = run("lock")
    assert outcome.code == 2
    assert list(images.path.glob("d/*.lock")) == []
    assert (
        "need torch 2.14.0, but the nearest that the conda channel has for base.conda is 2.13.0"
        in outcome.err
    )
    images.add("d", DEVICE.replace('"pytorch"', '"pytorch ==2.13.0"') + kernels)
    assert run("lock").code == 0


def test_a_release_with_only_a_cuda_wheel_is_installed_without_cuda(
    publish, run, images, site_mirror, tmp_path
):
    publish()
    files = {"vllm/__init__.py": "", "vllm/_C.abi3.so": "compiled"}
    site_mirror.publish(wheel("vllm", "1.1", ["web", "torch==2.8.0", "nvidia-stuff"], files))
    images.add("d", DEVICE.replace("1.0", "1.1"))
    assert run("lock").code == 0
    lock = lock_of(images)
    assert [file.name for file in lock.python] == ["web"]
    assert lock.torch["installed"] == "2.8.0"
    sent = download_layout(lock)["vllm"]["packages/vllm-1.1.tar.gz"]
    write_downloads({"sent": sent}, tmp_path, Packages(this_site()))
    with tarfile.open(tmp_path / "sent") as archive:
        assert sorted(archive.getnames()) == ["vllm/setup.py", "vllm/vllm/__init__.py"]


@pytest.fixture
def tomorrows(publish, tmp_path):
    """Publishes a release like today's newest, with one of its texts replaced."""

    def publish_with(old, new):
        vllm = release(tmp_path / "made-up", "second_runner")
        files = {str(path.relative_to(vllm.parent)): path.read_text() for path in vllm.rglob("*.py")}
        publish(more={name: text.replace(old, new) for name, text in files.items()})

    return publish_with


@pytest.mark.parametrize("command", ["lock", "--dry-run", "patches check"])
def test_what_a_release_has_moved_is_said_before_anything_is_built(tomorrows, run, images, command):
    tomorrows("def post_update_cpu", "def update")
    images.add("d", DEVICE + "serve.portable = true")
    outcome = run(*command.split())
    assert outcome.code == 4
    assert list(images.path.glob("d/*.lock")) == []
    assert f"second_runner, relies on:\n  {MOVED}\n" in outcome.err


def test_a_release_that_moves_nothing_needs_no_new_adapter(tomorrows, run, images):
    tomorrows("def post_update_cpu", "def unrelated(): ...\ndef post_update_cpu")
    images.add("d", DEVICE + "serve.portable = true")
    assert [run(word).code for word in ("lock", "--dry-run")] == [0, 0]
    report = json.loads(run("patches", "check", "--json").out)
    assert report["portable"] == {"adapter": "second_runner", "moved": [], "doubts": []}


@pytest.mark.parametrize(
    ("keys", "is_warned"), [("", False), ('serve.portable = true\nsteps = [{ script = "mend.sh" }]', True)]
)
def test_what_moved_stops_no_device_that_may_serve_anyway(tomorrows, run, images, keys, is_warned):
    tomorrows("def post_update_cpu", "def update")
    images.add("d", DEVICE + keys, {"mend.sh": "true"})
    outcome = run("lock")
    assert outcome.code == 0
    assert (MOVED in outcome.err) == is_warned
