"""Shorten the start of a server with one portable worker, nearly all of which is importing vLLM."""

from __future__ import annotations

import gc
import os

from ..import_hooks import after_call, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SWITCH = "KILN_FAST_START"
_OBJECTS_BETWEEN_COLLECTIONS = 2_000_000


def install() -> None:
    # Imports make millions of objects and almost no garbage. vLLM freezes them once it is up.
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    after_call("vllm.utils.gc_utils", "freeze_gc_heap", lambda: gc.set_threshold(*usual))
    # Each process collects garbage before vLLM freezes it. Freezing before weights load spares most objects that.
    when_imported("vllm.v1.engine.core_client", lambda _: gc.freeze())
    when_imported("vllm.platforms.cpu", _fork_the_engine)


def _fork_the_engine(module: Any) -> None:
    """vLLM spawns the engine to give native kernels their thread settings, and so imports everything a second time."""
    settle = module.CpuPlatform.check_and_update_config.__func__

    def check_and_update_config(cls: Any, config: Any) -> None:
        settle(cls, config)
        if config.parallel_config.distributed_executor_backend == "uni":
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    module.CpuPlatform.check_and_update_config = classmethod(check_and_update_config)
