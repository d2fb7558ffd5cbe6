"""One attention layer of the installed vLLM, called as that generation's model runner calls it."""

from itertools import accumulate
from types import SimpleNamespace

import torch
import vllm

SERIES = vllm.__version_tuple__[1]
HEADS, KV_HEADS, HEAD_SIZE, SCALE = 4, 2, 32, 0.2


class Layer:
    """Unwritten slots hold NaN."""

    def __init__(self, config, blocks, block_size, window=None, soft_cap=None, slopes=None, encoder=False):
        self.config, self.block_size, self.encoder = config, block_size, encoder
        if SERIES == 6:
            from vllm.attention.backends.torch_sdpa import TorchSDPABackend as Backend

            last = (None, soft_cap)
        else:
            from vllm.v1.attention.backends import cpu_attn

            Backend = cpu_attn.TorchSDPABackend if SERIES == 11 else cpu_attn.CPUAttentionBackend
            last = (soft_cap, "encoder_only" if encoder else "decoder")
        self.backend = Backend
        self.impl = Backend.get_impl_cls()(HEADS, HEAD_SIZE, SCALE, KV_HEADS, slopes, window, "auto", *last)
        shape = (0,) if encoder else Backend.get_kv_cache_shape(blocks, block_size, KV_HEADS, HEAD_SIZE)
        self.cache = torch.full(shape, torch.nan, dtype=config.model_config.dtype)

    def step(self, query, key, value, spans, table):
        """`spans` holds each request's new positions, and `table` its blocks."""
        size = self.block_size
        slots = torch.tensor(
            [
                row[at // size] * size + at % size
                for row, span in zip(table, spans, strict=True)
                for at in span
            ]
        )
        table = torch.tensor(table, dtype=torch.int32)
        if SERIES == 6:
            from vllm.attention import AttentionType

            kind = AttentionType.ENCODER_ONLY if self.encoder else AttentionType.DECODER
            metadata = self._v0_metadata(spans, table, slots)
            return self.impl.forward(query, key, value, self.cache, metadata, 1.0, 1.0, attn_type=kind)
        metadata = self._v1_metadata(spans, table, slots)
        owner = SimpleNamespace(_k_scale_float=1.0, _v_scale_float=1.0)
        if SERIES == 11:
            return self.impl.forward(owner, query, key, value, self.cache, metadata)
        query, key, value = (part.unflatten(1, (-1, HEAD_SIZE)) for part in (query, key, value))
        output = query.new_full(query.shape, torch.nan)
        return self.impl.forward(owner, query, key, value, self.cache, metadata, output=output).flatten(1)

    def _v0_metadata(self, spans, table, slots):
        lengths, prompts = [span.stop for span in spans], spans[0].start == 0
        return self.backend.make_metadata(
            is_prompt=prompts,
            slot_mapping=slots,
            multi_modal_placeholder_index_maps=None,
            seq_lens=lengths,
            seq_lens_tensor=torch.tensor([] if prompts else lengths),
            max_decode_seq_len=0 if prompts else max(lengths),
            num_prefills=len(spans) * prompts,
            num_prefill_tokens=len(slots) * prompts,
            num_decode_tokens=len(slots) * (not prompts),
            block_tables=torch.tensor([]) if prompts else table,
        )

    def _v1_metadata(self, spans, table, slots):
        from vllm.v1.attention.backends.utils import CommonAttentionMetadata

        starts = torch.tensor([0, *accumulate(map(len, spans))], dtype=torch.int32)
        lengths = torch.tensor([span.stop for span in spans], dtype=torch.int32)
        copies = {"seq_lens_cpu": lengths, "num_computed_tokens_cpu": lengths - starts.diff()}
        common = CommonAttentionMetadata(
            query_start_loc=starts,
            query_start_loc_cpu=starts,
            seq_lens=lengths,
            num_reqs=len(spans),
            num_actual_tokens=len(slots),
            max_query_len=max(map(len, spans)),
            max_seq_len=int(lengths.max()),
            block_table_tensor=table,
            slot_mapping=slots,
            causal=not self.encoder,
            **(copies if SERIES == 11 else {}),
        )
        spec = SimpleNamespace(head_size=HEAD_SIZE)
        return self.backend.get_builder_cls()(spec, [], self.config, torch.device("cpu")).build(0, common)
