"""The inputs of each draft pass in vLLM's own `eagle3` method."""

from typing import Any

import numpy as np
from torch import Tensor

from .twin import Array, replaces, spans

MODULE = "gpu.spec_decode.target_dependent_ar.speculator"


@replaces(f"{MODULE}._prepare_prefill_inputs_kernel")
def prepare_first_pass(
    grid: tuple[int],
    last_rows: Array,
    step: Array,
    input_ids: Array,
    positions: Array,
    query_start_loc: Array,
    seq_lens: Array,
    target_ids: Array,
    target_positions: Array,
    req_indices: Array,
    last_sampled: Array,
    next_prefill_tokens: Array,
    num_sampled: Array,
    num_rejected: Array,
    target_start_loc: Array,
    target_seq_lens: Array,
    _max_num_reqs: int,
    **_: Any,
) -> None:
    (count,) = grid
    for i, rows in enumerate(spans(target_start_loc, count)):
        start, last = rows.start, rows.stop - 1 - num_rejected[i]
        newest = last_sampled if num_sampled[i] > 0 else next_prefill_tokens
        input_ids[start:last] = target_ids[start + 1 : last + 1]
        input_ids[last], last_rows[i] = newest.flat[req_indices[i]], last
        positions[start : last + 1] = target_positions[start : last + 1]
    query_start_loc[:count], seq_lens[:count] = target_start_loc[:count], target_seq_lens[:count]
    query_start_loc[count:] = target_start_loc[count]
    seq_lens[count:], last_rows[count:], step[...] = 0, 0, 0


def _advance(positions: Array, seq_lens: Array, count: int, max_model_len: int) -> None:
    positions[:count] = np.minimum(positions[:count] + 1, max_model_len - 1)
    seq_lens[:count] = np.minimum(seq_lens[:count] + 1, max_model_len)


@replaces(f"{MODULE}._prepare_decode_inputs_kernel")
def prepare_second_pass(
    grid: Any,
    drafts: Array,
    _stride: int,
    target_seq_lens: Array,
    num_rejected: Array,
    input_ids: Array,
    positions: Array,
    sample_positions: Array,
    query_start_loc: Array,
    seq_lens: Array,
    max_model_len: int,
    _max_num_reqs: int,
    ADVANCE_DRAFT_POSITIONS: bool,
    **_: Any,
) -> None:
    count = len(drafts)
    input_ids[:count] = drafts
    sample_positions[:count] += 1
    query_start_loc[:] = np.minimum(np.arange(len(query_start_loc)), count)
    seq_lens[:count], seq_lens[count:] = target_seq_lens[:count] - num_rejected[:count], 0
    if ADVANCE_DRAFT_POSITIONS:
        _advance(positions, seq_lens, count, max_model_len)


@replaces(f"{MODULE}._update_draft_inputs_kernel")
def prepare_next_pass(
    grid: tuple[int],
    all_drafts: Array,
    _drafts_stride: int,
    next_hidden: Tensor,
    _next_stride: int,
    input_ids: Array,
    positions: Array,
    sample_positions: Array,
    seq_lens: Array,
    drafts: Array,
    step: Array,
    hidden: Tensor,
    _hidden_stride: int,
    _hidden_size: int,
    max_model_len: Array,
    num_steps: int,
    ADVANCE_DRAFT_POSITIONS: bool,
    **_: Any,
) -> None:
    (count,) = grid
    all_drafts[:count, step] = drafts[:count]
    if step < num_steps - 1:
        input_ids[:count], next_hidden[:count] = drafts[:count], hidden[:count]
        sample_positions[:count] += 1
        if ADVANCE_DRAFT_POSITIONS:
            _advance(positions, seq_lens, count, int(max_model_len))
