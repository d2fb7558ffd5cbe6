"""What each adapter relies on in vLLM. An adapter serves every release that has it, whatever its number."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Era:
    """The releases of vLLM that one adapter serves."""

    adapter: str
    """A module in `adapters/`, with an `install()`."""
    needs: tuple[str | tuple[str, ...], ...]
    """Targets, written as a runtime patch's are. Of a tuple, any one will do."""
    replaces: Mapping[str, str] = field(default_factory=dict)
    """Each public function of a module in `adapters/` replaces the one of that name in a module of vLLM."""
    callers: tuple[str, ...] = ()
    """Patterns for the files of vLLM that call native operators in every request."""

    @property
    def modules(self) -> set[str]:
        targets = (need if isinstance(need, str) else need[0] for need in self.needs)
        return {*(target.partition(":")[0] for target in targets), *self.replaces.values()}


_V1_ENGINE = (
    "vllm.config.compilation:CompilationConfig.custom_ops",
    "vllm.model_executor.layers.utils:check_cpu_sgl_kernel",
    "vllm.model_executor.layers.utils:cpu_unquantized_gemm(layer, x, weight, bias)",
    "vllm.platforms.cpu:CpuPlatform.check_and_update_config(cls, vllm_config)",
    "vllm.triton_utils.importing:HAS_TRITON",
    "vllm.v1.worker.cpu_worker:CPUWorker",
)
_ATTENTION_OPERATORS = (
    *_V1_ENGINE,
    "vllm.config.compilation:CompilationMode.NONE",
    "vllm.config.compilation:CompilationConfig.mode",
    "vllm.model_executor.layers.layernorm:RMSNorm",
    "vllm.model_executor.layers.rotary_embedding.base:RotaryEmbedding",
    "vllm.v1.attention.backends.cpu_attn:CPUAttentionBackendImpl",
)
_CALLERS = ("v1/attention/backends/cpu_attn.py", "v1/sample/**/*.py", "v1/worker/cpu_*.py")
_SLOT_MAPPING = "vllm.v1.worker.block_table:BlockTable.compute_slot_mapping"
_GRAMMAR = "vllm.v1.structured_output.utils:apply_grammar_bitmask"
_SDPA = "vllm.v1.attention.backends.cpu_attn:TorchSDPA"
_V0_SDPA = "vllm.attention.backends.torch_sdpa:TorchSDPA"

ERAS = (
    Era(
        "second_runner",
        (
            *_ATTENTION_OPERATORS,
            "vllm.platforms.cpu:CpuPlatform.uses_standalone_cpu_model_runner(cls)",
            "vllm.platforms.interface:CpuArchEnum.OTHER",
            "vllm.v1.sample.ops.topk_topp_sampler:apply_top_k_top_p_pytorch(logits, k, p, allow_cpu_sync)",
            "vllm.v1.worker.cpu.standalone_model_runner",
        ),
        {"attention_operators": "vllm._cpu_ops", "runner_operators": "vllm._cpu_ops"},
        (*_CALLERS, "v1/worker/cpu/**/*.py"),
    ),
    Era(
        "cpu_attn",
        (
            *_ATTENTION_OPERATORS,
            f"{_GRAMMAR}(scheduler_output, grammar_output, input_batch, logits)",
            (
                f"{_SLOT_MAPPING}(self, num_reqs, query_start_loc, positions)",
                f"{_SLOT_MAPPING}(self, req_indices, positions)",
            ),
            "vllm.v1.worker.cpu_model_runner:CPUModelRunner",
        ),
        {"attention_operators": "vllm._custom_ops"},
        _CALLERS,
    ),
    Era(
        "sdpa",
        (
            *_V1_ENGINE,
            f"{_GRAMMAR}(scheduler_output, input_batch, logits, device)",
            f"{_SDPA}BackendImpl.forward",
            f"{_SDPA}MetadataBuilderV1.build(self, common_prefix_len, common_attn_metadata, fast_build)",
            "vllm.config.compilation:CompilationLevel.NO_COMPILATION",
            "vllm.v1.worker.cpu_model_runner:CPUModelRunner._may_reorder_batch(self, scheduler_output)",
            "vllm.v1.worker.cpu_worker:CPUWorker._get_autobind_cpu_ids(self, cpu_selector)",
        ),
    ),
    Era(
        "v0_engine",
        (
            f"{_V0_SDPA}Backend.copy_blocks(kv_caches, src_to_dists)",
            f"{_V0_SDPA}BackendImpl.forward"
            "(self, query, key, value, kv_cache, attn_metadata, k_scale, v_scale, attn_type)",
            f"{_V0_SDPA}Metadata.is_prompt",
            "vllm.config:VllmConfig.__post_init__(self)",
            "vllm.model_executor.custom_op:CustomOp.dispatch_forward(self)",
            "vllm.model_executor.layers.linear:UnquantizedLinearMethod.apply(self, layer, x, bias)",
            "vllm.model_executor.layers.vocab_parallel_embedding:UnquantizedEmbeddingMethod.apply",
            "vllm.platforms.cpu:CpuPlatform",
        ),
    ),
)

# vLLM's code names these operators, but with an adapter installed it never calls them.
BYPASSED_OPERATORS = (
    "cpu_topk_sampling",
    "cpu_topp_sampling",
    "cpu_topk_topp_sampling",
    "cpu_topk_topp_exact",
)
