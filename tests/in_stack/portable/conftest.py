import json

import pytest

TINY_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "max_position_embeddings": 2048,
    "torch_dtype": "bfloat16",
}


@pytest.fixture(scope="session")
def make_config(tmp_path_factory):
    """vLLM's real configuration for a model that has only a config.json."""
    from vllm import EngineArgs, ModelRegistry
    from vllm.model_executor.models.llama import LlamaForCausalLM

    # vLLM would otherwise start another Python to inspect the class.
    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)

    def make(model=None, **arguments):
        folder = tmp_path_factory.mktemp("model")
        (folder / "config.json").write_text(json.dumps(TINY_LLAMA | (model or {})))
        return EngineArgs(model=str(folder), skip_tokenizer_init=True, **arguments).create_engine_config()

    return make
