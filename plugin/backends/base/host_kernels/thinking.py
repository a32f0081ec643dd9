"""`thinking_token_budget`: forces the end marker once a request has reasoned for long enough."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from .implementation import Array, replaces
from .logits import drafts_before

FORCED_LOGIT = 1e9


def _last_match(text: Array, marker: Array, since: int, otherwise: int) -> int:
    since = max(0, since)
    if len(text) - since < len(marker):
        return otherwise
    hits = np.flatnonzero((sliding_window_view(text[since:], len(marker)) == marker).all(axis=1))
    return since + int(hits[-1]) if len(hits) else otherwise


@replaces(
    "gpu.sample.thinking_budget._update_committed_marker_cache_kernel",
    ignores="START_LEN NATURAL_END_LEN BLOCK",
)
def find_markers(
    grid: Any,
    req_ids: Array,
    thinking_token_budget: Array,
    all_token_ids: Array,
    total_len: Array,
    cached_last_start: Array,
    cached_last_end: Array,
    cached_scan_pos: Array,
    reasoning_start_token_ids: Array,
    natural_reasoning_end_token_ids: Array,
    MAX_LEN: int,
) -> None:
    for req_index in req_ids[thinking_token_budget[req_ids] >= 0]:
        text = all_token_ids[req_index, : total_len[req_index]]
        if cached_scan_pos[req_index] > len(text):
            cached_scan_pos[req_index], cached_last_start[req_index], cached_last_end[req_index] = (
                0,
                -1,
                -1,
            )
        for found, marker in (
            (cached_last_start, reasoning_start_token_ids),
            (cached_last_end, natural_reasoning_end_token_ids),
        ):
            found[req_index] = _last_match(
                text, marker, cached_scan_pos[req_index], found[req_index]
            )
        cached_scan_pos[req_index] = max(0, len(text) + 1 - MAX_LEN)


@replaces(
    "gpu.sample.thinking_budget._thinking_budget_kernel",
    ignores="START_LEN NATURAL_END_LEN END_LEN",
)
def force_end(
    grid: Any,
    logits: Tensor,
    expanded_idx_mapping: Array,
    thinking_token_budget: Array,
    all_token_ids: Array,
    total_len: Array,
    input_ids: Array,
    expanded_local_pos: Array,
    cached_last_start: Array,
    cached_last_end: Array,
    reasoning_start_token_ids: Array,
    natural_reasoning_end_token_ids: Array,
    reasoning_end_token_ids: Array,
) -> None:
    for row in np.flatnonzero(thinking_token_budget[expanded_idx_mapping] >= 0).tolist():
        req_index = expanded_idx_mapping[row]
        known = total_len[req_index]
        text = np.append(
            all_token_ids[req_index, :known], drafts_before(row, input_ids, expanded_local_pos)
        )
        start = _last_match(
            text,
            reasoning_start_token_ids,
            known + 1 - len(reasoning_start_token_ids),
            cached_last_start[req_index],
        )
        end = _last_match(
            text,
            natural_reasoning_end_token_ids,
            known + 1 - len(natural_reasoning_end_token_ids),
            cached_last_end[req_index],
        )
        if (
            start > end
            and len(text) - start - len(reasoning_start_token_ids)
            >= thinking_token_budget[req_index]
        ):
            begun = [
                n
                for n in range(1, len(reasoning_end_token_ids))
                if np.array_equal(text[-n:], reasoning_end_token_ids[:n])
            ]
            logits[row, reasoning_end_token_ids[max(begun, default=0)]] = FORCED_LOGIT
