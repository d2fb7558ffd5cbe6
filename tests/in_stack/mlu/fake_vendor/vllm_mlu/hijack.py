import torch
from vllm.config import ModelConfig
from vllm.engine.arg_utils import EngineArgs

from ._mlu_utils import USE_PAGED, BlockSizeInfo

upstream_arguments, upstream_config = EngineArgs.add_cli_args, EngineArgs.create_engine_config


def add_cli_args(parser):
    actions = upstream_arguments(parser)._option_string_actions
    actions["--block-size"].choices, actions["--block-size"].default = None, -1
    actions["--kv-cache-dtype"].choices += ["int8"]
    return parser


def create_engine_config(self):
    self.disable_custom_all_reduce = True
    if "3" in torch.mlu.get_device_name(0) and self.tensor_parallel_size > 1:
        self.enforce_eager = True
    config = upstream_config(self)
    BlockSizeInfo.set_block_size(2048 if self.block_size == 16 and not USE_PAGED else self.block_size)
    config.cache_config.block_size = BlockSizeInfo.BLOCK_SIZE
    return config


def set_context_mlugraph_info(self, enabled, batch_size, length):
    self.vendor_graph = (enabled, batch_size, length)


EngineArgs.add_cli_args = staticmethod(add_cli_args)
EngineArgs.create_engine_config = create_engine_config
ModelConfig.set_context_mlugraph_info = set_context_mlugraph_info
