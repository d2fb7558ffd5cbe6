import importlib
import sys
import threading

import fake_npu
import pytest
import torch
from vllm.distributed.device_communicators import cuda_communicator

from vllm_kiln_plugin import runtime

TARGET = "vllm_ascend.worker.v2.utils"
CUDA_NAMES = [*fake_npu.SAME_NAMES, "CUDAGraph", "graph"]
CUDA = {name: getattr(torch.cuda, name) for name in CUDA_NAMES}
CUDA_COMMUNICATOR = cuda_communicator.CudaCommunicator


@pytest.fixture(scope="module")
def loaded():
    """Arms the set, and imports a name from its target as the model runner does."""
    importlib.import_module("vllm.compilation.cuda_graph")  # Before any library can see the fake card.
    fake_npu.install()
    patch = runtime.arm("ascend-cuda-aliases")
    state_before = patch.state
    from vllm_ascend.worker.v2.utils import torch_cuda_wrapper

    return patch, (state_before, patch.state), torch_cuda_wrapper


@pytest.fixture
def stock(loaded):
    loaded[0].undo()
    yield sys.modules[TARGET]
    vars(torch.cuda).update(CUDA)
    cuda_communicator.CudaCommunicator = CUDA_COMMUNICATOR


@pytest.fixture
def patched(loaded, stock):
    loaded[0].apply()
    return stock


@pytest.fixture
def graphs(stock, monkeypatch):
    """The main graph's workspaces and the draft's."""
    acl_graph = sys.modules["vllm_ascend.compilation.acl_graph"]
    made = {"main": {8: torch.zeros(1)}, "draft": {8: torch.ones(1)}}
    monkeypatch.setattr(acl_graph, "_graph_params", acl_graph.GraphParams({}, made["main"], {}, {}))
    monkeypatch.setattr(acl_graph, "_draft_graph_params", acl_graph.GraphParams({}, made["draft"], {}, {}))
    with stock.torch_cuda_wrapper():
        return made


def aliased():
    return [name for name in CUDA_NAMES if getattr(torch.cuda, name) is not CUDA[name]]


def communicator():
    return cuda_communicator.CudaCommunicator.__name__


def released(graphs):
    return [name for name, workspaces in graphs.items() if not torch.is_tensor(workspaces[8])]


def break_release(monkeypatch, workspaces):
    def weak_ref_tensor(tensor):
        if tensor is workspaces[8]:
            raise OSError("no weak reference")
        return fake_npu.weak_ref_tensor(tensor)

    monkeypatch.setattr(sys.modules["torch_npu"]._C, "_weak_ref_tensor", weak_ref_tensor)


def test_importing_the_target_applies_the_set(loaded, stock):
    _, states, imported_by_name = loaded
    assert states == ("armed", "applied")
    assert imported_by_name is not stock.torch_cuda_wrapper


def test_twelve_aliases_stay_for_the_process(patched):
    for _ in range(2):
        with patched.torch_cuda_wrapper():
            assert len(aliased()) == 12
        assert all(getattr(torch.cuda, name) is getattr(torch.npu, name) for name in fake_npu.SAME_NAMES)
        assert torch.cuda.CUDAGraph is torch.npu.NPUGraph
        assert torch.cuda.graph is patched.torch_npu_graph_wrapper


def test_the_aliases_stay_after_an_error_in_the_block(patched):
    with pytest.raises(KeyError), patched.torch_cuda_wrapper():
        raise KeyError
    assert len(aliased()) == 12


def test_stock_leaves_half_of_the_aliases(stock, monkeypatch):
    monkeypatch.delattr(torch.npu, "NPUGraph")
    with pytest.raises(AttributeError), stock.torch_cuda_wrapper():
        pass
    assert len(aliased()) == 6


@pytest.mark.parametrize("name", [*fake_npu.SAME_NAMES, "NPUGraph", "graph"])
def test_one_missing_name_means_no_alias(patched, monkeypatch, name):
    monkeypatch.delattr(torch.npu, name)
    with pytest.raises(RuntimeError, match=f"lacks {name},"), patched.torch_cuda_wrapper():
        pass
    assert aliased() == []


def test_nested_switches_restore_the_communicator_on_error(patched):
    with patched.communicator_switch():
        with pytest.raises(KeyError), patched.communicator_switch():
            raise KeyError
        assert communicator() == "NPUCommunicator"
    assert communicator() == "CudaCommunicator"
    with pytest.raises(KeyError), patched.communicator_switch():
        raise KeyError
    assert communicator() == "CudaCommunicator"


def test_a_switch_that_cannot_start_does_not_spoil_the_next(patched, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setitem(sys.modules, "vllm_ascend.distributed.device_communicators.npu_communicator", None)
        with pytest.raises(ImportError), patched.communicator_switch():
            pass
    with patched.communicator_switch():
        assert communicator() == "NPUCommunicator"
    assert communicator() == "CudaCommunicator"


def overlap_two_threads(utils):
    """The communicator when only the later of two captures is left, and when both have ended."""
    started, may_end = threading.Event(), threading.Event()

    def earlier():
        with utils.communicator_switch():
            started.set()
            may_end.wait(60)

    thread = threading.Thread(target=earlier)
    thread.start()
    assert started.wait(60)
    with utils.communicator_switch():
        may_end.set()
        thread.join()
        during = communicator()
    return during, communicator()


def test_stock_gets_overlapping_threads_backwards(stock):
    assert overlap_two_threads(stock) == ("CudaCommunicator", "NPUCommunicator")


def test_overlapping_threads_share_the_switch(patched):
    assert overlap_two_threads(patched) == ("NPUCommunicator", "CudaCommunicator")


def test_a_capture_releases_both_workspaces_at_its_end(patched, graphs):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, "pool"):
        assert (graph.state, released(graphs)) == ("capturing", [])
    assert (graph.state, graph.pool, released(graphs)) == ("captured", "pool", ["main", "draft"])


def test_a_failed_capture_releases_both_workspaces(patched, graphs):
    with pytest.raises(MemoryError), torch.cuda.graph(torch.cuda.CUDAGraph()):
        raise MemoryError
    assert released(graphs) == ["main", "draft"]


def test_stock_skips_the_draft_and_hides_the_captures_error(stock, graphs, monkeypatch):
    break_release(monkeypatch, graphs["main"])
    with pytest.raises(OSError, match="no weak"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        raise MemoryError
    assert released(graphs) == []


@pytest.mark.parametrize(("broken", "other"), [("main", "draft"), ("draft", "main")])
def test_one_failed_release_does_not_skip_the_other(patched, graphs, monkeypatch, broken, other):
    break_release(monkeypatch, graphs[broken])
    with pytest.raises(OSError, match="no weak"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        pass
    assert released(graphs) == [other]


def test_a_failed_release_does_not_hide_the_captures_error(patched, graphs, monkeypatch):
    break_release(monkeypatch, graphs["main"])
    with pytest.raises(MemoryError), torch.cuda.graph(torch.cuda.CUDAGraph()):
        raise MemoryError
    assert released(graphs) == ["draft"]


def test_stock_refuses_torchs_own_keyword(stock, graphs):
    with pytest.raises(TypeError, match="cuda_graph"), torch.cuda.graph(cuda_graph=torch.cuda.CUDAGraph()):
        pass


@pytest.mark.parametrize("keyword", ["cuda_graph", "npu_graph"])
def test_either_keyword_names_the_graph(patched, graphs, keyword):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(**{keyword: graph}, pool="pool"):
        pass
    assert (graph.state, graph.pool) == ("captured", "pool")
