import pytest

from vllm_kiln.host.remedies import host_remedy, remedies_for


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("Error while creating shared memory segment /dev/shm/nccl-x", "--shm-size"),
        ("get_mempolicy: Operation not permitted", "SYS_NICE"),
        ("Warning: numa_migrate_pages failed. errno: 1", "SYS_NICE"),
        ("RuntimeError: The NVIDIA driver on your system is too old", "older than the image"),
        ("CUDA driver version is insufficient for CUDA runtime version", "older than the image"),
        ("OSError: Could not load this library: /site/torchaudio/lib/_torchaudio.so", "python.exclude"),
        ("RuntimeError: can't start new thread", "clone3"),
    ],
)
def test_a_log_is_explained(line, advice):
    (remedy,) = remedies_for(f"loading\n{line}\n")
    assert advice in remedy
    assert "privileged" not in remedy
    assert bool(host_remedy(line)) == (advice == "clone3")
