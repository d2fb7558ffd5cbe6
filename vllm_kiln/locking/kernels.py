"""Refuse a lock with which a device cannot compile vLLM's kernels."""

from packaging.version import Version

from vllm_kiln.devices.device import Device
from vllm_kiln.devices.values import CONDA_TORCH, conda_name, names_no_version
from vllm_kiln.errors import UsageError
from vllm_kiln.locking.lock_file import Lock


def check_kernels(device: Device, lock: Lock) -> None:
    """Python code copes with a near PyTorch, but C++ kernels are written for one."""
    spec = device.spec
    version = lock.inputs.vllm_version
    if not spec.compiles_kernels:
        return
    if lock.vllm_as_source is not None and lock.inputs.vllm_commit:
        raise UsageError(
            "vllm.commit gives a wheel with no sources, and this device compiles its kernels.",
            f'Name the repository too: source = {{ git = "URL", ref = "{spec.vllm.commit}" }} under [vllm].',
        )
    if lock.vllm_as_source is not None:
        raise UsageError(
            f"vLLM {version} has no source archive on the index, so its kernels cannot be compiled.",
            "Choose another release, or name its repository under [vllm.source].",
        )
    is_open = any(conda_name(line) == CONDA_TORCH and names_no_version(line) for line in spec.base.conda)
    if not is_open or not lock.torch:
        return
    minor_versions = {Version(torch).release[:2] for torch in lock.torch.values()}
    if len(minor_versions) > 1:
        nearest = lock.torch["installed"]
        raise UsageError(
            f"The kernels of vLLM {version} need torch {lock.torch_asked}, but the nearest that the conda "
            f"channel has for base.conda is {nearest}.",
            "Choose another vllm.version, or a device with the portable kernels. To compile against that "
            f'torch anyway, pin it: base.conda = ["{CONDA_TORCH} =={nearest} cpu*"].',
        )
