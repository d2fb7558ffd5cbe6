"""Makes the CUDA stand-ins of vllm-ascend's V2 model runner safe against errors and threads.

Only that runner imports the patched module, so anywhere else the patch stays `armed`. The aliases stay for the life
of the process, because vLLM uses them long after the runner is built.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

from vllm_kiln_plugin.runtime import Changes, PatchSet

patch = PatchSet(
    reason="vllm-ascend can alias half of torch.cuda, lose CudaCommunicator and keep a graph's workspace.",
    remove_when="vllm-ascend aliases all or none, counts communicator switches and frees both workspaces.",
    upstream="https://github.com/vllm-project/vllm-ascend/blob/v0.23.0/vllm_ascend/worker/v2/utils.py",
    versions={"vllm_ascend": ">=0.23,<0.24"},
    processes=[],  # Only the V2 model runner imports the target, and only on a card.
)

_Original = Callable[..., AbstractContextManager[None]]
_logger = logging.getLogger("vllm.kiln.ascend")
_NPU_NAMES = (
    "Event",
    "Stream",
    "stream",
    "default_stream",
    "current_stream",
    "graph_pool_handle",
    "NPUGraph",
    "graph",
    "synchronize",
    "set_stream",
    "current_device",
    "mem_get_info",
)


@contextmanager
def _alias_all_or_none(utils: ModuleType, original: _Original) -> Iterator[None]:
    """The aliases outlive the block on purpose: vLLM uses them long afterwards."""
    npu = getattr(utils.torch, "npu", None)
    if missing := [name for name in _NPU_NAMES if not hasattr(npu, name)]:
        raise RuntimeError(
            f"torch.npu lacks {', '.join(missing)}, so torch.cuda was left as it is. "
            "Install the torch-npu release that this vllm-ascend requires."
        )
    with original():
        yield


class _SharedSwitch:
    """The first capture to start switches the communicator, and the last one to end switches it back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._switch = ExitStack()
        self._captures = 0

    @contextmanager
    def during_capture(self, original: _Original) -> Iterator[None]:
        with self._lock:
            if not self._captures:
                self._switch.enter_context(original())
            self._captures += 1
        try:
            yield
        finally:
            with self._lock:
                self._captures -= 1
                if not self._captures:
                    self._switch.close()


def _release_workspaces(utils: ModuleType) -> None:
    try:
        utils.weak_ref_workspaces(utils.get_graph_params())
    finally:
        utils.weak_ref_workspaces(utils.get_draft_graph_params())


@contextmanager
def _capture(utils: ModuleType, _original: _Original, *args: Any, **kwargs: Any) -> Iterator[None]:
    if "cuda_graph" in kwargs and not args:  # torch_npu calls this first parameter npu_graph.
        args = (kwargs.pop("cuda_graph"),)
    try:
        with utils.torch.npu.graph(*args, **kwargs):
            yield
    except BaseException:
        # The capture's own error is the one that callers act on, as with running out of memory.
        try:
            _release_workspaces(utils)
        except Exception:
            _logger.exception("Could not release the graph workspaces after a failed capture.")
        raise
    _release_workspaces(utils)


@patch.on_import(
    "vllm_ascend.worker.v2.utils",
    needs=[
        "vllm_ascend.worker.v2.utils:torch_cuda_wrapper()",
        "vllm_ascend.worker.v2.utils:communicator_switch()",
        "vllm_ascend.worker.v2.utils:torch_npu_graph_wrapper(*args, **kwargs)",
        "vllm_ascend.compilation.acl_graph:weak_ref_workspaces(params)",
        "vllm_ascend.compilation.acl_graph:get_graph_params()",
        "vllm_ascend.compilation.acl_graph:get_draft_graph_params()",
    ],
)
def harden(utils: ModuleType, changes: Changes) -> None:
    changes.wrap(utils, "torch_cuda_wrapper", partial(_alias_all_or_none, utils))
    changes.wrap(utils, "communicator_switch", _SharedSwitch().during_capture)
    changes.wrap(utils, "torch_npu_graph_wrapper", partial(_capture, utils))
