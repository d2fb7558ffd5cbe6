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
# Where the newest releases, and where older ones, make the socket that the server listens on.
_SOCKET_MODULES = ("vllm.entrypoints.launchers.launcher", "vllm.entrypoints.openai.api_server")


def install() -> None:
    # Imports make millions of objects and almost no garbage. vLLM freezes them once it is up.
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    after_call("vllm.utils.gc_utils", "freeze_gc_heap", lambda: gc.set_threshold(*usual))
    # Each process collects garbage before vLLM freezes it. Freezing before weights load spares most objects that.
    when_imported("vllm.v1.engine.core_client", lambda _: gc.freeze())
    when_imported("vllm.platforms.cpu", _fork_the_engine)
    for name in _SOCKET_MODULES:
        when_imported(name, _keep_the_port_from_forks)


def _fork_the_engine(module: Any) -> None:
    """vLLM spawns the engine to give native kernels their thread settings, and so imports everything a second time."""
    settle = module.CpuPlatform.check_and_update_config.__func__

    def check_and_update_config(cls: Any, config: Any) -> None:
        settle(cls, config)
        if config.parallel_config.distributed_executor_backend == "uni":
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    module.CpuPlatform.check_and_update_config = classmethod(check_and_update_config)


def _keep_the_port_from_forks(module: Any) -> None:
    """A stopping server describes any other process that has its port, and fails if that one ends meanwhile."""
    create = getattr(module, "create_server_socket", None)
    if create is None:
        return

    def create_server_socket(*arguments: Any, **keywords: Any) -> Any:
        listener = create(*arguments, **keywords)
        os.register_at_fork(after_in_child=listener.close)
        return listener

    module.create_server_socket = create_server_socket
