import os
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_kiln_plugin.entrypoint import caches

RECORD = "site/kernels-1.dist-info/RECORD"
GPU = "proc/driver/nvidia/gpus/0/information"


@pytest.fixture
def write(tmp_path):
    def write_file(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    return write_file


@pytest.fixture
def start(tmp_path, monkeypatch):
    """The variables of a server that has started and ended."""
    monkeypatch.setattr(caches, "PROC", tmp_path / "proc")
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr(os, "set_inheritable", lambda lock, _: locks.append(lock))
    locks = []

    def run(**given):
        environment = {"HOME": str(tmp_path), "TMPDIR": str(tmp_path / "tmp"), **given}
        notes = caches.place(environment, tmp_path / "records", is_root_chosen=caches.ROOT in given)
        while locks:
            os.close(locks.pop())
        return {**environment, "notes": notes}

    return run


@pytest.mark.parametrize(
    "variable",
    [
        "VLLM_CACHE_ROOT",
        "TRITON_CACHE_DIR",
        "TORCHINDUCTOR_CACHE_DIR",
        "FLASHINFER_WORKSPACE_BASE",
        "TILELANG_CACHE_DIR",
        "CUDA_CACHE_PATH",
    ],
)
def test_one_volume_keeps_each_cache(start, tmp_path, variable):
    assert Path(start()[variable]).is_relative_to(tmp_path / ".cache/vllm")


def test_a_restart_finds_the_same_folders(start, write):
    write("proc/cpuinfo", "cpu MHz : 2000\nflags : avx2\n")
    write(GPU, "Model: H100\nGPU UUID: 1\n")
    first = start()
    write("proc/cpuinfo", "cpu MHz : 3000\nflags : avx2\n")
    write(GPU, "Model: H100\nGPU UUID: 2\n")
    assert start() == first


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("records/source-patches.json", "another patch"),
        ("records/lock.json", "another compiler"),
        ("records/runtime-patches/fix.py", "another patch"),
        (RECORD, "another package"),
        ("proc/cpuinfo", "flags\t: avx512f"),
        (GPU, "Model: \t B200"),
    ],
)
def test_other_software_or_hardware_shares_nothing(start, write, file, text):
    first = start()
    write(file, text)
    assert start()[caches.ROOT] != first[caches.ROOT]


def test_the_users_variables_win(start):
    variables = start(VLLM_CACHE_ROOT="/mine", TRITON_CACHE_DIR="/triton")
    assert variables["VLLM_CACHE_ROOT"] == "/mine"
    assert variables["TRITON_CACHE_DIR"] == "/triton"
    assert variables["CUDA_CACHE_PATH"] == "/mine/cuda"


def test_a_volume_that_cannot_be_written_gets_a_warning_and_a_substitute(start, write, tmp_path):
    write(".cache/vllm", "not a folder")
    variables = start()
    assert Path(variables[caches.ROOT]).parent == tmp_path / "tmp"
    assert "fsGroup" in variables["notes"][0]


def started_images(start, write, numbers):
    folders = []
    for number in numbers:
        write(RECORD, str(number))
        folders.append(Path(start()[caches.ROOT]))
        os.utime(folders[-1] / "last-start", (number, number))
    return folders


def test_only_the_last_three_images_keep_their_folders(start, write, tmp_path):
    write(".cache/vllm/image-of-mine/last-start", "")
    os.utime(tmp_path / ".cache/vllm/image-of-mine/last-start", (0, 0))
    folders = started_images(start, write, range(1, 6))
    assert [folder.exists() for folder in folders] == [False, False, True, True, True]
    assert (tmp_path / ".cache/vllm/image-of-mine").exists()


def test_a_running_server_keeps_its_folder(start, write, tmp_path):
    script = (
        "import os, pathlib; from vllm_kiln_plugin.entrypoint import caches\n"
        "caches.place(os.environ, pathlib.Path('absent'), is_root_chosen=False)\n"
        "os.execvp('sh', ['sh', '-c', 'echo $VLLM_CACHE_ROOT; cat'])"
    )
    environment = {"HOME": str(tmp_path), "PYTHONPATH": str(Path(caches.__file__).parents[2])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, text=True, **pipes) as server:
        folder = Path(server.stdout.readline().strip())
        os.utime(folder / "last-start", (0, 0))
        started_images(start, write, range(1, 5))
        assert folder.exists()
