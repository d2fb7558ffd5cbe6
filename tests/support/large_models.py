"""Stand-ins for large models: each folder has a full-size configuration, a small model's tokenizer, and no weights."""

import json

from tokenizers import AddedToken, Tokenizer

_USUAL = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "torch_dtype": "bfloat16", "tie_word_embeddings": False}
_BLOCK_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "weight_block_size": [128, 128],
}


def _config(
    architecture, model_type, *, layers, width, heads, shared_heads, inner, vocabulary, context, **more
):
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": shared_heads,
        "intermediate_size": inner,
        "vocab_size": vocabulary,
        "max_position_embeddings": context,
        **_USUAL,
        **more,
    }


# fmt: off
CONFIGS = {
    "llama-3.3-70b": _config(
        "LlamaForCausalLM", "llama", layers=80, width=8192, heads=64, shared_heads=8, inner=28672,
        vocabulary=128256, context=131072, head_dim=128, rope_theta=500000.0, rms_norm_eps=1e-5,
        rope_scaling={"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
                      "original_max_position_embeddings": 8192},
    ),
    "qwen2.5-72b-awq": _config(
        "Qwen2ForCausalLM", "qwen2", layers=80, width=8192, heads=64, shared_heads=8, inner=29696,
        vocabulary=152064, context=32768, rope_theta=1e6, torch_dtype="float16", sliding_window=131072,
        use_sliding_window=False, max_window_layers=70,
        quantization_config={"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm",
                             "zero_point": True},
    ),
    "qwen3-32b-fp8": _config(
        "Qwen3ForCausalLM", "qwen3", layers=64, width=5120, heads=64, shared_heads=8, inner=25600,
        vocabulary=151936, context=40960, head_dim=128, rope_theta=1e6, quantization_config=_BLOCK_FP8,
    ),
    "qwen3-235b-a22b": _config(
        "Qwen3MoeForCausalLM", "qwen3_moe", layers=94, width=4096, heads=64, shared_heads=4, inner=12288,
        vocabulary=151936, context=40960, head_dim=128, rope_theta=1e6, num_experts=128, num_experts_per_tok=8,
        moe_intermediate_size=1536, norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[],
    ),
    "mixtral-8x22b": _config(
        "MixtralForCausalLM", "mixtral", layers=56, width=6144, heads=48, shared_heads=8, inner=16384,
        vocabulary=32768, context=65536, rope_theta=1e6, rms_norm_eps=1e-5, num_local_experts=8,
        num_experts_per_tok=2, sliding_window=None,
    ),
    "gemma-2-27b": _config(
        "Gemma2ForCausalLM", "gemma2", layers=46, width=4608, heads=32, shared_heads=16, inner=36864,
        vocabulary=256000, context=8192, head_dim=128, rope_theta=10000.0, query_pre_attn_scalar=144,
        sliding_window=4096, attn_logit_softcapping=50.0, final_logit_softcapping=30.0, tie_word_embeddings=True,
        hidden_act="gelu_pytorch_tanh", hidden_activation="gelu_pytorch_tanh",
    ),
    "deepseek-v3": _config(
        "DeepseekV3ForCausalLM", "deepseek_v3", layers=61, width=7168, heads=128, shared_heads=128, inner=18432,
        vocabulary=129280, context=163840, rope_theta=10000, q_lora_rank=1536, kv_lora_rank=512,
        qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128, first_k_dense_replace=3, moe_layer_freq=1,
        n_routed_experts=256, n_shared_experts=1, num_experts_per_tok=8, n_group=8, topk_group=4,
        moe_intermediate_size=2048, norm_topk_prob=True, routed_scaling_factor=2.5, scoring_func="sigmoid",
        topk_method="noaux_tc", num_nextn_predict_layers=1, quantization_config=_BLOCK_FP8,
        rope_scaling={"type": "yarn", "factor": 40, "beta_fast": 32, "beta_slow": 1, "mscale": 1.0,
                      "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096},
    ),
    "glm-4.5": _config(
        "Glm4MoeForCausalLM", "glm4_moe", layers=92, width=5120, heads=96, shared_heads=8, inner=12288,
        vocabulary=151552, context=131072, head_dim=128, rope_theta=1e6, rms_norm_eps=1e-5, attention_bias=True,
        partial_rotary_factor=0.5, use_qk_norm=True, first_k_dense_replace=3, n_routed_experts=160,
        n_shared_experts=1, num_experts_per_tok=8, n_group=1, topk_group=1, moe_intermediate_size=1536,
        norm_topk_prob=True, routed_scaling_factor=2.5, num_nextn_predict_layers=1,
    ),
    "gpt-oss-120b": _config(
        "GptOssForCausalLM", "gpt_oss", layers=36, width=2880, heads=64, shared_heads=8, inner=2880,
        vocabulary=201088, context=131072, head_dim=64, rope_theta=150000, rms_norm_eps=1e-5, attention_bias=True,
        sliding_window=128, layer_types=["sliding_attention", "full_attention"] * 18, num_local_experts=128,
        num_experts_per_tok=4, experts_per_token=4, swiglu_limit=7.0,
        rope_scaling={"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False,
                      "original_max_position_embeddings": 4096},
        quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
    ),
    "phi-4": _config(
        "Phi3ForCausalLM", "phi3", layers=40, width=5120, heads=40, shared_heads=10, inner=17920,
        vocabulary=100352, context=16384, rope_theta=250000, rms_norm_eps=1e-5, sliding_window=None,
        original_max_position_embeddings=16384,
    ),
    "qwen3-next-80b": _config(
        "Qwen3NextForCausalLM", "qwen3_next", layers=48, width=2048, heads=16, shared_heads=2, inner=5120,
        vocabulary=151936, context=262144, head_dim=256, rope_theta=1e7, partial_rotary_factor=0.25,
        full_attention_interval=4, linear_conv_kernel_dim=4, linear_key_head_dim=128, linear_value_head_dim=128,
        linear_num_key_heads=16, linear_num_value_heads=32, num_experts=512, num_experts_per_tok=10,
        moe_intermediate_size=512, shared_expert_intermediate_size=512, norm_topk_prob=True,
        decoder_sparse_step=1, mlp_only_layers=[],
    ),
}
# fmt: on

_TEMPLATE = """\
{% if tools %}<|im_start|>system
You may call these: {{ tools | tojson }}<|im_end|>
{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or '' }}{% for call in message.tool_calls or [] %}CALL{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
HERMES_CALL = (
    '<tool_call>\n{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n'
    "</tool_call>"
)
LLAMA_CALL = '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}'
_BAR = "\N{FULLWIDTH VERTICAL LINE}"
# Parsers look their markers up in the vocabulary.
_MARKERS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<|assistant|>"),
    *(f"<{_BAR}tool▁{name}{_BAR}>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")),
]


def write_model(folder, config, tokenizer_file, *, call=""):
    """`call` is how its chat template writes a tool call."""
    folder.mkdir(parents=True)
    tokenizer = Tokenizer.from_file(str(tokenizer_file))
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in _MARKERS])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(_TEMPLATE.replace("CALL", call))
    (folder / "config.json").write_text(json.dumps(config))
    return folder
