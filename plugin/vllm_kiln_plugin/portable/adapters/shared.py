"""What is common to several adapters."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import functional

from ...import_hooks import when_imported
from .. import layers
from ..registry import register

_NATIVE_LIBRARIES = (
    "_C",
    "_C_AVX2",
    "_C_AVX512",
    "_C_SVE128",
    "_C_SVE256",
    "_C_stable_libtorch",
    "_moe_C",
    "_moe_C_stable_libtorch",
    "_qutlass_C",
    "_deepselect_C",
)

_ACTIVATIONS: dict[str, Callable[..., object]] = {
    "gelu_new(Tensor(a!) output, Tensor x) -> ()": layers.gelu_tanh,
    "gelu_fast(Tensor(a!) output, Tensor x) -> ()": layers.gelu_tanh,
    "gelu_quick(Tensor(a!) output, Tensor x) -> ()": layers.gelu_sigmoid,
    # In some releases, the gated layers look these up as they are built, even with custom operators off.
    "gelu_and_mul(Tensor(a!) output, Tensor x) -> ()": layers.gated(functional.gelu),
    "gelu_tanh_and_mul(Tensor(a!) output, Tensor x) -> ()": layers.gated(
        partial(functional.gelu, approximate="tanh")
    ),
    "silu_and_mul(Tensor(a!) output, Tensor x) -> ()": layers.gated(functional.silu),
}


def adapt_v1_engine() -> None:
    hide_native_kernels()
    register("_C", _ACTIVATIONS | THREAD_OPERATORS)
    register("_C_utils", THREAD_OPERATORS)
    when_imported("vllm.model_executor.layers.utils", _adapt_linear_layers)
    when_imported("vllm.v1.sample.ops.topk_topp_sampler", _keep_seeds)


def _keep_seeds(module: Any) -> None:
    """Up to 0.28, the compiled CPU sampler ignores every seed unless all requests of the step have one."""
    sampler: Any = getattr(module, "TopKTopPSampler", None)
    code = sampler.forward_cpu.__code__ if hasattr(sampler, "forward_cpu") else None
    if code and "compiled_random_sample" in code.co_names + code.co_varnames:
        sampler.forward_cpu = sampler.forward_native


def hide_native_kernels() -> None:
    """A native library would define the same operators again, which aborts the process."""
    for name in _NATIVE_LIBRARIES:
        # None makes the import fail, as it does in a vLLM that was built with no kernels.
        sys.modules.setdefault(f"vllm.{name}", None)  # type: ignore[arg-type]


def _adapt_linear_layers(module: Any) -> None:
    # On CPUs with AMX, vLLM would repack small weights for a native kernel and drop the originals.
    module.check_cpu_sgl_kernel = lambda *weight: False
    module.cpu_unquantized_gemm = _linear


def _linear(
    layer: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    # vLLM's parameters pass every use, even a look at their dtype, through a Python hook that does nothing.
    with torch._C.DisableTorchFunctionSubclass():
        return layers.linear(x, weight, bias)


def adapt_structured_output(module: Any) -> None:
    apply_bitmask = module.apply_grammar_bitmask
    signature = inspect.signature(apply_bitmask)

    def apply_to_constrained_rows(*args: Any, **kwargs: Any) -> None:
        """Before 0.18, a type other than float32 or a row with no grammar ends the engine on a CPU."""
        given = signature.bind(*args, **kwargs).arguments
        constrained = given.get("grammar_output", given["scheduler_output"]).structured_output_request_ids
        logits = given["logits"]
        places = given["input_batch"].req_id_to_index
        names = [name for name in constrained if name in places]
        if rows := [places[name] for name in names]:
            batch = SimpleNamespace(
                req_ids=names, req_id_to_index={name: at for at, name in enumerate(names)}
            )
            wide = logits[rows].float()
            apply_bitmask(**given | {"input_batch": batch, "logits": wide})
            logits[rows] = wide.to(logits.dtype)

    module.apply_grammar_bitmask = apply_to_constrained_rows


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
