"""vLLM's wrappers of the operators that update the second model runner's state, under vLLM's names.

A request keeps one row of the runner's state for life. `idx_mapping` gives that row for each request of
the step, and `query_start_loc` says where its tokens start among the step's.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from .. import cache, sampling
from ..errors import UnsupportedError


def _tokens(idx_mapping: Tensor, query_start_loc: Tensor) -> tuple[Tensor, Tensor]:
    """For each token of the step: its request's row, and how many of that request's tokens precede it."""
    starts = query_start_loc[: len(idx_mapping) + 1].long()
    requests = torch.repeat_interleave(starts.diff())
    return idx_mapping[requests], torch.arange(len(requests)) - starts[requests]


def _spans(idx_mapping: Tensor, query_start_loc: Tensor) -> Iterator[tuple[int, tuple[int, int]]]:
    return zip(idx_mapping.tolist(), pairwise(query_start_loc.tolist()), strict=False)


def gather_block_table_cpu(
    block_table: Tensor, output: Tensor, idx_mapping: Tensor, num_blocks: Tensor, num_reqs_padded: int
) -> None:
    width = max(num_blocks[idx_mapping].tolist(), default=0)
    output[: len(idx_mapping), :width] = block_table[idx_mapping, :width]
    output[len(idx_mapping) : num_reqs_padded] = 0


def compute_slot_mapping_cpu(
    block_table: Tensor,
    slot_mapping: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    positions: Tensor,
    block_size: int,
    mapping_enabled: bool,
    pad_slot_id: int,
) -> None:
    slot_mapping.fill_(pad_slot_id)
    if mapping_enabled:
        rows, _ = _tokens(idx_mapping, query_start_loc)
        real = (rows >= 0).nonzero().flatten()
        slot_mapping[real] = cache.slots_of(block_table, rows[real], positions[real], block_size)


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    lengths = prefill_len.tolist()
    computed = num_computed_tokens.tolist()
    for row, (start, stop) in _spans(idx_mapping, query_start_loc):
        if computed[row] < lengths[row]:
            end = computed[row] + stop - start
            input_ids[start:stop] = all_token_ids[row, computed[row] : end]
            ahead = all_token_ids[row, end : lengths[row]][: len(next_prefill_tokens)]
            next_prefill_tokens[:, row] = 0
            next_prefill_tokens[: len(ahead), row] = ahead


def get_prompt_logprobs_token_ids_cpu(
    num_tokens: int,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    all_token_ids: Tensor,
) -> Tensor:
    rows, offsets = _tokens(idx_mapping, query_start_loc)
    # Nothing follows the last position of a full context, and vLLM drops that token's score.
    following = (num_computed_tokens[rows] + offsets + 1).clamp_(max=all_token_ids.shape[1] - 1)
    token_ids = torch.zeros(num_tokens, dtype=torch.int64)
    token_ids[: len(rows)] = all_token_ids[rows, following]
    return token_ids


def prepare_pos_seq_lens_cpu(
    idx_mapping: Tensor, query_start_loc: Tensor, num_computed_tokens: Tensor, pos: Tensor, seq_lens: Tensor
) -> None:
    rows, offsets = _tokens(idx_mapping, query_start_loc)
    pos[: len(rows)] = num_computed_tokens[rows] + offsets
    count = len(idx_mapping)
    seq_lens[:count] = num_computed_tokens[idx_mapping] + query_start_loc[: count + 1].diff()
    seq_lens[count:] = 0


def prepare_mrope_positions_cpu(
    positions: Tensor,
    prefill_positions: Tensor,
    prefill_delta: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    prefill_lens: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    rows, offsets = _tokens(idx_mapping, query_start_loc)
    places = num_computed_tokens[rows] + offsets
    axes = torch.arange(len(positions))[:, None]
    in_prompt = places < prefill_lens[rows]
    given = prefill_positions[rows * len(positions) + axes, places * in_prompt]
    positions[:, : len(rows)] = torch.where(in_prompt, given, places + prefill_delta[rows])


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_sampled_tokens: int,
) -> Tensor:
    """Speculative decoding is refused, so each request has one row of logits and no drafts."""
    count = len(idx_mapping)
    if (num_logits, num_new_sampled_tokens) != (count, 1):
        raise UnsupportedError("The portable kernels sample one token for each request in a step.")
    last = query_start_loc[1 : count + 1].long() - 1
    decoding = seq_lens[:count] > prefill_len[idx_mapping]
    input_ids[last[decoding]] = last_sampled_tokens.flatten()[idx_mapping[decoding]].to(input_ids.dtype)
    return last


def post_update_cpu(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
) -> None:
    count = len(idx_mapping)
    real = idx_mapping >= 0
    for column in range(sampled_tokens.shape[1]):
        has_token = real & (num_sampled[:count] > column)
        rows = idx_mapping[has_token]
        tokens = sampled_tokens[:count, column][has_token]
        last_sampled_tokens.view(-1)[rows] = tokens
        all_token_ids[rows, total_len[rows]] = tokens.to(all_token_ids.dtype)
        total_len[rows] += 1
        if output_bin_counts is not None:
            output_bin_counts[rows, tokens] += 1
    computed = 0 if query_start_loc is None else query_start_loc[: count + 1].diff()
    num_computed_tokens[idx_mapping[real]] += (computed - num_rejected[:count])[real]


def gumbel_sample_cpu(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    tokens = sampling.greedy(logits)
    temperatures = temperature.tolist()
    for index, row in enumerate(expanded_idx_mapping.tolist()):
        if row >= 0 and temperatures[row]:
            divisor = temperatures[row] if apply_temperature else 1
            scores = logits[index, None].double() / divisor
            # A request has one seed for all its tokens. Python hashes whole numbers alike in every process.
            seed = hash((int(seeds[row]), int(positions[index]), is_drafting))
            tokens[index] = sampling.gumbel(scores, torch.tensor([seed]))
    return tokens


def apply_logit_bias_cpu(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    positions: Tensor,
    num_allowed_token_ids: Tensor,
    allowed_token_ids: Tensor,
    num_logit_bias: Tensor,
    logit_bias_token_ids: Tensor,
    logit_bias: Tensor,
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    restore_when_all_masked: Tensor,
    stop_token_ids: Tensor,
    check_all_masked_rows: bool,
) -> None:
    for scores, row, position in zip(logits, expanded_idx_mapping.tolist(), positions.tolist(), strict=False):
        allowed = allowed_token_ids[row, : num_allowed_token_ids[row]]
        if len(allowed):
            kept = scores[allowed]
            scores.fill_(-torch.inf)
            scores[allowed] = kept
        biased = slice(int(num_logit_bias[row]))
        scores.index_add_(0, logit_bias_token_ids[row, biased], logit_bias[row, biased])
        if position + 1 < min_lens[row]:
            stops = stop_token_ids[row, : num_stop_token_ids[row]]
            kept = scores[stops]
            scores[stops] = -torch.inf
            # A grammar may allow nothing but the end, which then comes before `min_tokens`.
            if check_all_masked_rows and restore_when_all_masked[row] and scores.isneginf().all():
                scores[stops] = kept
