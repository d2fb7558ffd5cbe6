import importlib
import json
import logging
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm import EngineArgs
from vllm.config import ModelConfig

from vllm_kiln_plugin.vendors.mlu_engine_args import patch


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "max_position_embeddings": 65536}
    (folder / "config.json").write_text(json.dumps(config))
    # Inspecting the real model class starts a Python of its own. Imported here, it is inspected in this one.
    from vllm import ModelRegistry
    from vllm.model_executor.models.llama import LlamaForCausalLM

    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
    return str(folder)


@pytest.fixture(autouse=True)
def card(monkeypatch):
    """The card's `get_device_name`. Afterwards vLLM is as it was, whoever patched it."""
    name = mock.Mock(return_value="MLU370-X8")
    monkeypatch.setitem(sys.modules, "torch_mlu", ModuleType("torch_mlu"))
    monkeypatch.setattr(torch, "mlu", SimpleNamespace(get_device_name=name), raising=False)
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    methods = {method: vars(EngineArgs)[method] for method in ("add_cli_args", "create_engine_config")}
    with mock.patch.dict(os.environ):
        yield name
    patch.undo()
    for method, original in methods.items():
        setattr(EngineArgs, method, original)
    if hasattr(ModelConfig, "set_context_mlugraph_info"):
        del ModelConfig.set_context_mlugraph_info
    for module in [module for module in sys.modules if module.startswith("vllm_mlu")]:
        del sys.modules[module]


@pytest.fixture
def load_vendor(monkeypatch):
    def load():
        monkeypatch.syspath_prepend(Path(__file__).parent / "fake_vendor")
        importlib.import_module("vllm_mlu.hijack")

    return load


@pytest.fixture(params=["no vendor", "vendor first", "vendor last"])
def start(request, card, load_vendor):
    """Patch vLLM for a card, in each order that an image can bring about."""

    def start(name="MLU370-X8", **variables):
        card.return_value = name
        os.environ.update(variables)
        if request.param == "vendor first":
            load_vendor()
        patch.apply()
        if request.param == "vendor last":
            load_vendor()

    return start
