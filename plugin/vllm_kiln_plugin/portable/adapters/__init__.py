"""One adapter for each vLLM generation: a module whose `install()` binds the kernels to that generation."""

from __future__ import annotations

import atexit
import functools
import gc
import importlib
import importlib.metadata
from typing import Any

from ...import_hooks import when_imported
from ..errors import UnsupportedError

_ADAPTER_BY_SERIES = {"0.6": "v0_6", "0.11": "v0_11", "0.18": "v0_18", "0.23": "v0_18", "0.32": "v0_32"}


@functools.cache
def activate() -> None:
    """Install the adapter for the installed vLLM, once in each process."""
    name = adapter_name(importlib.metadata.version("vllm"))
    importlib.import_module(f"{__name__}.{name}").install()
    when_imported("vllm.model_executor.models.registry", _inspect_models_here)
    # Collecting all of torch and vLLM at exit takes seconds in each process, and `docker stop` allows ten.
    atexit.register(gc.freeze)


def _inspect_models_here(registry: Any) -> None:
    # vLLM imports itself again in a new process only to keep CUDA uninitialised, which costs a third of a start.
    registry._run_in_subprocess = lambda inspect: inspect()


def adapter_name(vllm_version: str) -> str:
    series = ".".join(vllm_version.split(".")[:2])
    if series not in _ADAPTER_BY_SERIES:
        supported = ", ".join(f"{known}.x" for known in _ADAPTER_BY_SERIES)
        raise UnsupportedError(
            f"The portable kernels have no adapter for vLLM {vllm_version}. "
            f"Use vLLM {supported}, or an image with native kernels."
        )
    return _ADAPTER_BY_SERIES[series]
