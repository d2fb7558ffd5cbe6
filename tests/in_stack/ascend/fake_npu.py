"""What torch_npu would bring on a machine with a card. All of vllm-ascend, vLLM and torch is real."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import SimpleNamespace

import torch

SAME_NAMES = [
    *("Event", "Stream", "stream", "default_stream", "current_stream", "graph_pool_handle"),
    *("synchronize", "set_stream", "current_device", "mem_get_info"),
]


class Capture:
    def __init__(self, npu_graph, pool=None, stream=None):
        self.graph = npu_graph
        npu_graph.pool = pool

    def __enter__(self):
        self.graph.state = "capturing"

    def __exit__(self, *error):
        self.graph.state = "captured"


def weak_ref_tensor(tensor):
    return ("weak", tensor)


def install():
    torch.npu = SimpleNamespace(
        graph=Capture, **{name: type(name, (), {}) for name in (*SAME_NAMES, "NPUGraph", "ExternalEvent")}
    )
    torch_npu = sys.modules["torch_npu"] = module_from_spec(ModuleSpec("torch_npu", None))
    torch_npu.npu = torch.npu
    torch_npu._C = SimpleNamespace(_NPUTaskGroupHandle=object, _weak_ref_tensor=weak_ref_tensor)
