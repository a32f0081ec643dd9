"""The bookkeeping around verification, and the inputs of vLLM's own `draft_model` method."""

from typing import Any

import numpy as np

from .twin import Array, replaces, spans


@replaces("gpu.spec_decode.rejection_sampler._gather_draft_sampled_kernel")
def gather_draft_sampled(
    grid: Any,
    drafts: Array,
    draft_positions: Array,
    input_ids: Array,
    positions: Array,
    logits_indices: Array,
    req_indices: Array,
    depths: Array,
    prefill_lens: Array,
    _num_logits: int,
    **_: Any,
) -> None:
    draft_positions[:] = positions[logits_indices]
    # The scheduler pads a prompt's last token with rows that nothing drafted.
    padding = (depths > 0) & (draft_positions - depths < prefill_lens[req_indices])
    drafts[:] = np.where(padding, -1, input_ids[logits_indices])


@replaces("gpu.spec_decode.rejection_sampler._flatten_sampled_kernel")
def flatten_sampled(
    grid: Any,
    flat: Array,
    sampled: Array,
    _stride: int,
    num_sampled: Array,
    cu_num_logits: Array,
    **_: Any,
) -> None:
    for tokens, count, start in zip(sampled, num_sampled, cu_num_logits[:-1], strict=True):
        flat[start : start + count] = tokens[:count]


@replaces("gpu.spec_decode.standalone_ar.speculator._prepare_prefill_inputs_kernel")
def prepare_draft_model_inputs(
    grid: tuple[int],
    target_ids: Array,
    target_positions: Array,
    last_sampled: Array,
    req_indices: Array,
    input_ids: Array,
    positions: Array,
    last_rows: Array,
    query_start_loc: Array,
    seq_lens: Array,
    target_start_loc: Array,
    target_seq_lens: Array,
    num_rejected: Array,
    _max_num_reqs: int,
    max_model_len: int,
    **_: Any,
) -> None:
    (count,) = grid
    for i, rows in enumerate(spans(target_start_loc, count)):
        start, end = rows.start + i, rows.stop + i + 1
        query_start_loc[i], last_rows[i] = start, end - 1 - num_rejected[i]
        input_ids[start:end] = 0
        input_ids[start : last_rows[i]] = target_ids[rows.start : rows.stop - num_rejected[i]]
        input_ids[last_rows[i]] = last_sampled[req_indices[i], 0]
        steps = target_positions[rows.start] + np.arange(end - start)
        positions[start:end] = np.minimum(steps, max_model_len - 1)
    seq_lens[:count] = np.minimum(target_seq_lens[:count] + 1, max_model_len)
    query_start_loc[count:] = target_start_loc[count] + count
    seq_lens[count:], last_rows[count:] = 0, 0
