"""One attention layer driven as vLLM drives it, and the dense formula that it must agree with."""

import itertools
import random
from dataclasses import dataclass

import torch
from portable_harness import assert_rounds_to, vllm_ops


@dataclass
class Features:
    causal: bool = True
    window: int = -1
    soft_cap: float = 0.0
    alibi: bool = False
    sinks: bool = False


class PagedLayer:
    """Its shape is drawn from the seed. Unwritten slots hold NaN, and blocks are handed out shuffled."""

    def __init__(self, seed, dtype, features, capacity=2048):
        self.random = random.Random(seed)
        torch.manual_seed(seed)
        self.dtype, self.features = dtype, features
        self.kv_heads = self.random.choice([1, 2, 3])
        self.heads = self.kv_heads * self.random.choice([1, 2, 4])
        self.head_size = self.random.choice([32, 64, 80])
        self.block_size = self.random.choice([16, 32, 128])
        self.scale = self.random.uniform(0.5, 2) * self.head_size**-0.5
        self.slopes = torch.rand(self.heads) / 4 if features.alibi else None
        self.sinks = torch.randn(self.heads) * 3 if features.sinks else None
        blocks = capacity // self.block_size + 16
        shape = (blocks, self.kv_heads, 2 * self.block_size, self.head_size)
        self.key_cache, self.value_cache = torch.full(shape, torch.nan, dtype=dtype).chunk(2, dim=2)
        self.free_blocks = self.random.sample(range(1, blocks), blocks - 1)
        self.blocks, self.keys, self.values = {}, {}, {}

    def share_prefix(self, name, source, block_count):
        tokens = block_count * self.block_size
        self.blocks[name] = self.blocks[source][:block_count]
        self.keys[name], self.values[name] = self.keys[source][:tokens], self.values[source][:tokens]

    def check_step(self, new_tokens, dynamic_causal=None):
        self.append(new_tokens)
        self.check_attention(new_tokens, dynamic_causal)

    def append(self, new_tokens):
        # Slices of one projection, as in a model: not contiguous.
        fused = torch.randn(sum(new_tokens.values()), 2 * self.kv_heads, self.head_size).to(self.dtype)
        key, value = fused.chunk(2, dim=1)
        positions = []
        for name, rows in _rows(new_tokens).items():
            known = len(self.keys.setdefault(name, key[:0]))
            self.keys[name] = torch.cat([self.keys[name], key[rows]])
            self.values[name] = torch.cat([self.values.get(name, value[:0]), value[rows]])
            positions += range(known, len(self.keys[name]))
            while len(self.blocks.setdefault(name, [])) * self.block_size < len(self.keys[name]):
                self.blocks[name].append(self.free_blocks.pop())
        slots = torch.empty(len(key), dtype=torch.int64)
        torch.ops._C.compute_slot_mapping_kernel_impl(
            _starts(new_tokens), torch.tensor(positions), self._table(new_tokens), slots, self.block_size
        )
        vllm_ops.cpu_attn_reshape_and_cache(key, value, self.key_cache, self.value_cache, slots, "vec")

    def check_attention(self, query_counts, dynamic_causal=None):
        query = torch.randn(sum(query_counts.values()), self.heads + 1, self.head_size).to(self.dtype)[:, 1:]
        output = torch.full(query.shape, torch.nan, dtype=self.dtype)
        step = {
            "query_start_loc": _starts(query_counts),
            "seq_lens": torch.tensor([len(self.keys[name]) for name in query_counts], dtype=torch.int32),
            "causal": self.features.causal,
            "dynamic_causal": None if dynamic_causal is None else torch.tensor(dynamic_causal).int(),
        }
        metadata = vllm_ops.cpu_attn_get_scheduler_metadata(
            len(query_counts),
            self.heads,
            self.kv_heads,
            self.head_size,
            dtype=self.dtype,
            sliding_window_size=-1,
            isa=self.random.choice(["vec", "vec16", "amx", "neon"]),
            enable_kv_split=True,
            **step,
        )
        causal = dynamic_causal or [self.features.causal] * len(query_counts)
        # Windowed and global layers can share one step's metadata.
        for window in sorted({-1, self.features.window}):
            vllm_ops.cpu_attention_with_kv_cache(
                query,
                self.key_cache,
                self.value_cache,
                output,
                scale=self.scale,
                alibi_slopes=self.slopes,
                sliding_window=window,
                block_table=self._table(query_counts),
                softcap=self.features.soft_cap,
                scheduler_metadata=metadata,
                s_aux=self.sinks,
                **step,
            )
            for (name, rows), is_causal in zip(_rows(query_counts).items(), causal, strict=True):
                assert_rounds_to(output[rows], self._dense(name, query[rows], is_causal, window))

    def _dense(self, name, query, causal, window):
        group = self.heads // self.kv_heads
        key = self.keys[name].double().repeat_interleave(group, dim=1)
        value = self.values[name].double().repeat_interleave(group, dim=1)
        scores = torch.einsum("qhd,khd->hqk", query.double(), key) * self.scale
        behind = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
        if self.features.soft_cap:
            scores = self.features.soft_cap * torch.tanh(scores / self.features.soft_cap)
        if self.slopes is not None:
            scores -= self.slopes.double()[:, None, None] * behind.abs()
        weights = scores.exp()
        if causal:
            weights *= behind >= 0
        if window > 0:
            weights *= behind.abs() < window
        total = weights.sum(-1, keepdim=True)
        if self.sinks is not None:
            total += self.sinks.double().exp()[:, None, None]
        return torch.einsum("hqk,khd->qhd", weights / total, value)

    def _table(self, names):
        width = max(len(self.blocks[name]) for name in names) + 1
        return torch.tensor([(self.blocks[name] + [0] * width)[:width] for name in names], dtype=torch.int32)


def _starts(counts):
    return torch.tensor([0, *itertools.accumulate(counts.values())], dtype=torch.int32)


def _rows(counts):
    bounds = itertools.pairwise(_starts(counts).tolist())
    return {name: slice(*pair) for name, pair in zip(counts, bounds, strict=True)}
