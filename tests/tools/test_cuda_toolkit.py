"""The script that makes a toolkit of NVIDIA's wheels, and FlashInfer's prebuilt kernels from an index on loopback."""

import os
import re
import subprocess

import pytest

from support.cuda_wheels import install_wheels, link_toolkit, linked_toolkit
from support.mirror import wheel
from vllm_kiln._util.paths import BUILT_IN_DEVICES
from vllm_kiln.locking.lock_file import read_lock

PAGE = (BUILT_IN_DEVICES.parent / "docs/reference/devices.md").read_text()
FLASHINFER = next(
    file.version
    for file in read_lock(BUILT_IN_DEVICES / "cuda/linux-amd64.lock").python
    if file.name == "flashinfer-python"
)
PROVIDERS = [f"flashinfer-jit-cache-sm{name}" for name in ("75", "80", "89", "90a", "100a", "103a", "120f")]
ON_A_BASE = """
base = { image = "card", python = "3.12", glibc = "2.35" }
vllm = { version = "0.36.0", source = "base" }
"""


def test_a_kernel_that_is_linked_with_the_stub_asks_for_the_drivers_library(tmp_path):
    home = linked_toolkit(tmp_path)
    (tmp_path / "kernel.c").write_text("int cuInit(unsigned); void launch(void) { cuInit(0); }")
    command = ["cc", "kernel.c", "-shared", "-fPIC", "-Wl,--as-needed", f"-L{home}/lib64/stubs", "-lcuda"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert b"libcuda.so.1\0" in (tmp_path / "a.out").read_bytes()
    assert not list(home.rglob("libcuda.so.1"))


def test_a_toolkit_that_is_already_there_is_left_alone(tmp_path):
    install_wheels(tmp_path)
    (tmp_path / "cuda/bin").mkdir(parents=True)
    (tmp_path / "cuda/bin/nvcc").touch()
    assert link_toolkit(tmp_path).returncode == 0
    assert os.listdir(tmp_path / "cuda") == ["bin"]


def test_wheels_with_no_nvcc_give_no_toolkit(tmp_path):
    assert link_toolkit(tmp_path).returncode == 0
    assert not (tmp_path / "cuda").exists()


def test_an_nvcc_of_another_version_stops_the_build_with_the_line_to_add(tmp_path):
    install_wheels(tmp_path, nvcc_release="13.4")
    result = link_toolkit(tmp_path)
    assert result.returncode == 1
    assert 'constraints = ["nvidia-cuda-nvcc==13.0.*", ' in result.stderr


def example(containing):
    (block,) = [block for block in re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL) if containing in block]
    return block


@pytest.fixture
def lock_example(kiln, images, site_mirror, new_mirror):
    """As FlashInfer publishes them: two indexes with no dates, and a package that requires every architecture."""
    site_mirror.publish(wheel("uv", "0.13.0"))
    site_mirror.publish(wheel("flashinfer-cubin", "99"))
    cubins = new_mirror()
    cubins.publish(wheel("flashinfer-cubin", FLASHINFER), uploaded=None)
    modules = new_mirror()
    version = f"{FLASHINFER}+cu130"
    needs = [f"{name}=={version}" for name in PROVIDERS]
    modules.publish(wheel("flashinfer-jit-cache", version, needs), uploaded=None)
    for name in PROVIDERS:
        modules.publish(wheel(name, version), uploaded=None)
    site_mirror.ca.write_text(site_mirror.ca.read_text() + cubins.ca.read_text() + modules.ca.read_text())

    def lock(*, names_indexes=True):
        if names_indexes:
            settings = example("[mirrors.python_packages]")
            settings = settings.replace("https://mirror.example/flashinfer/cu130", modules.index)
            with open(os.environ["KILN_CONFIG"], "a") as site:
                site.write(settings.replace("https://mirror.example/flashinfer", cubins.index))
        images.add("team", example("flashinfer-cubin==").replace('extends = "cuda"', ON_A_BASE))
        return kiln("lock", "--images", images, "--device=team", "--platform=amd64")

    return lock


def test_the_manuals_example_locks_the_prebuilt_kernels_for_hopper(lock_example, images):
    outcome = lock_example()
    assert outcome.code == 0, outcome.err
    assert {file.name: file.version for file in read_lock(images.path / "team/linux-amd64.lock").python} == {
        "flashinfer-cubin": FLASHINFER,
        "flashinfer-jit-cache": f"{FLASHINFER}+cu130",
        "flashinfer-jit-cache-sm90a": f"{FLASHINFER}+cu130",
    }


def test_without_the_indexes_the_error_names_the_package(lock_example):
    outcome = lock_example(names_indexes=False)
    assert outcome.code == 2
    assert "flashinfer-" in outcome.err
