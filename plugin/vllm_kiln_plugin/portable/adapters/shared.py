"""What the adapters of several generations do alike."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from .. import layers

_NATIVE_LIBRARIES = (
    "_C",
    "_C_AVX2",
    "_C_AVX512",
    "_C_stable_libtorch",
    "_moe_C",
    "_moe_C_stable_libtorch",
    "_qutlass_C",
    "_deepselect_C",
)

GELU_OPERATORS: dict[str, Callable[..., object]] = {
    "gelu_new(Tensor(a!) output, Tensor x) -> ()": layers.gelu_tanh,
    "gelu_fast(Tensor(a!) output, Tensor x) -> ()": layers.gelu_tanh,
    "gelu_quick(Tensor(a!) output, Tensor x) -> ()": layers.gelu_sigmoid,
}
# Before 0.32, the gated GELU layer looks these up as it is built, even with custom operators off.
GATED_GELU_OPERATORS: dict[str, Callable[..., object]] = {
    "gelu_and_mul(Tensor(a!) output, Tensor x) -> ()": lambda output, x: _gated_gelu(output, x, "none"),
    "gelu_tanh_and_mul(Tensor(a!) output, Tensor x) -> ()": lambda output, x: _gated_gelu(output, x, "tanh"),
}


def _gated_gelu(output: torch.Tensor, x: torch.Tensor, approximate: str) -> None:
    gate, up = x.chunk(2, dim=-1)
    output.copy_(torch.nn.functional.gelu(gate, approximate=approximate) * up)


def hide_native_kernels() -> None:
    """A native library would define the same operators again, which aborts the process."""
    for name in _NATIVE_LIBRARIES:
        # None makes the import fail, as it does in a vLLM that was built with no kernels.
        sys.modules.setdefault(f"vllm.{name}", None)  # type: ignore[arg-type]


def adapt_linear_layers(module: Any) -> None:
    # On CPUs with AMX, vLLM would repack small weights for a native kernel and drop the originals.
    module.check_cpu_sgl_kernel = lambda n, k, dtype: False
    module.cpu_unquantized_gemm = _linear


def _linear(
    layer: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    # vLLM's parameters pass every use, even a look at their dtype, through a Python hook that does nothing.
    with torch._C.DisableTorchFunctionSubclass():
        return layers.linear(x, weight, bias)


def bind_threads(cpu_list: str) -> str:
    """Run one thread for each CPU of a list such as `0-3,8`, and keep the process on them."""
    spans = [part.split("-") for part in cpu_list.split(",")]
    try:
        cpus = {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
        os.sched_setaffinity(0, cpus)
    except (ValueError, OSError) as error:
        raise ValueError(
            f"VLLM_CPU_OMP_THREADS_BIND names {cpu_list!r}, which is no list of this container's CPUs. "
            "Give one such as 0-3,8, or unset it."
        ) from error
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    return f"Threads are bound to CPUs {cpu_list}."


THREAD_OPERATORS: dict[str, Callable[..., object]] = {
    "init_cpu_threads_env(str cpu_ids) -> str": bind_threads
}
