"""The bookkeeping around verification, and the inputs of vLLM's own `draft_model` method."""

from typing import Any

import numpy as np

from .implementation import Array, replaces, spans


@replaces("gpu.spec_decode.rejection_sampler._gather_draft_sampled_kernel", ignores="num_logits")
def gather_draft_sampled(
    grid: Any,
    draft_sampled: Array,
    pos: Array,
    input_ids: Array,
    positions: Array,
    logits_indices: Array,
    expanded_idx_mapping: Array,
    expanded_local_pos: Array,
    prefill_len: Array,
) -> None:
    pos[:] = positions[logits_indices]
    # The scheduler pads a prompt's last token with draft positions that nothing filled.
    padding = (expanded_local_pos > 0) & (
        pos - expanded_local_pos < prefill_len[expanded_idx_mapping]
    )
    draft_sampled[:] = np.where(padding, -1, input_ids[logits_indices])


@replaces("gpu.spec_decode.rejection_sampler._flatten_sampled_kernel")
def flatten_sampled(
    grid: Any,
    flat_sampled: Array,
    sampled: Array,
    num_sampled: Array,
    cu_num_logits: Array,
) -> None:
    for tokens, count, start in zip(sampled, num_sampled, cu_num_logits[:-1], strict=True):
        flat_sampled[start : start + count] = tokens[:count]


@replaces(
    "gpu.spec_decode.standalone_ar.speculator._prepare_prefill_inputs_kernel",
    ignores="max_num_reqs",
)
def prepare_draft_model_inputs(
    grid: tuple[int],
    target_input_ids: Array,
    target_positions: Array,
    last_sampled: Array,
    idx_mapping: Array,
    out_input_ids: Array,
    out_positions: Array,
    last_token_indices: Array,
    out_query_start_loc: Array,
    out_seq_lens: Array,
    query_start_loc: Array,
    seq_lens: Array,
    num_rejected: Array,
    max_model_len: int,
) -> None:
    (count,) = grid
    for i, rows in enumerate(spans(query_start_loc, count)):
        start, end = rows.start + i, rows.stop + i + 1
        out_query_start_loc[i], last_token_indices[i] = start, end - 1 - num_rejected[i]
        out_input_ids[start:end] = 0
        out_input_ids[start : last_token_indices[i]] = target_input_ids[
            rows.start : rows.stop - num_rejected[i]
        ]
        out_input_ids[last_token_indices[i]] = last_sampled[idx_mapping[i], 0]
        steps = target_positions[rows.start] + np.arange(end - start)
        out_positions[start:end] = np.minimum(steps, max_model_len - 1)
    out_seq_lens[:count] = np.minimum(seq_lens[:count] + 1, max_model_len)
    out_query_start_loc[count:] = query_start_loc[count] + count
    out_seq_lens[count:], last_token_indices[count:] = 0, 0
