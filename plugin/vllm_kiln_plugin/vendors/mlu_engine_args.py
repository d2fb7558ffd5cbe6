"""Cambricon MLU: block size, eager mode and graph settings in vLLM 0.6.4's engine arguments."""

from __future__ import annotations

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from vllm_kiln_plugin.portable import SWITCH
from vllm_kiln_plugin.runtime import Changes, NotNeeded, PatchSet
from vllm_kiln_plugin.vendors import _mlu_card as card
from vllm_kiln_plugin.vendors import _mlu_rules as rules

patch = PatchSet(
    reason="MLU cards need their own block sizes, no custom all-reduce, and eager tensor parallelism on 3xx.",
    remove_when="The MLU370 stack moves to a vLLM whose platform plugin settles these in check_and_update_config.",
    upstream="https://github.com/Cambricon/vllm-mlu",
    versions={"vllm": ">=0.6.4,<0.6.5"},
    processes=["front-end", "engine-core"],
)


@patch.on_import(
    "vllm.engine.arg_utils",
    needs=[
        "vllm.engine.arg_utils:AsyncEngineArgs",
        "vllm.engine.arg_utils:EngineArgs.add_cli_args(parser)",
        "vllm.engine.arg_utils:EngineArgs.create_engine_config(self)",
        "vllm.engine.arg_utils:EngineArgs.create_model_config(self)",
    ],
)
def adjust_engine_args(module: ModuleType, changes: Changes) -> None:
    if os.environ.get(SWITCH) == "1" and not os.environ.get(card.SIMULATED_CARD):
        raise NotNeeded("portable mode, with no simulated card")
    engine_args = module.EngineArgs
    changes.set(engine_args, "block_size", rules.UNSET)
    # Each dataclass has its own __init__, with vLLM's default of 16 compiled in.
    for owner in (engine_args, module.AsyncEngineArgs):
        changes.wrap(owner, "__init__", _initialise)
    changes.wrap(engine_args, "add_cli_args", rules.add_cli_args)
    changes.wrap(engine_args, "create_model_config", rules.create_model_config)
    changes.wrap(engine_args, "create_engine_config", rules.create_engine_config)


def _initialise(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    block_size_position = list(self.__dataclass_fields__).index("block_size")
    if len(args) <= block_size_position:
        kwargs.setdefault("block_size", rules.UNSET)
    graph = {name: kwargs.pop(name) for name in rules.GRAPH_SETTINGS if name in kwargs}
    original(self, *args, **kwargs)
    vars(self).update(graph)
