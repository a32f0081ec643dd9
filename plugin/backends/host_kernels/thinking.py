"""`thinking_token_budget`: forces the end marker once a request has reasoned for long enough."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from .logits import drafts_before
from .twin import Array, replaces

FORCED_LOGIT = 1e9


def _last_match(text: Array, marker: Array, since: int, otherwise: int) -> int:
    since = max(0, since)
    if len(text) - since < len(marker):
        return otherwise
    hits = np.flatnonzero((sliding_window_view(text[since:], len(marker)) == marker).all(axis=1))
    return since + int(hits[-1]) if len(hits) else otherwise


@replaces("gpu.sample.thinking_budget._update_committed_marker_cache_kernel")
def find_markers(
    grid: Any,
    req_indices: Array,
    budgets: Array,
    all_token_ids: Array,
    _stride: int,
    total_lens: Array,
    last_starts: Array,
    last_ends: Array,
    scanned: Array,
    start_marker: Array,
    end_marker: Array,
    MAX_LEN: int,
    **_: Any,
) -> None:
    for req_index in req_indices[budgets[req_indices] >= 0]:
        text = all_token_ids[req_index, : total_lens[req_index]]
        if scanned[req_index] > len(text):
            scanned[req_index], last_starts[req_index], last_ends[req_index] = 0, -1, -1
        for found, marker in ((last_starts, start_marker), (last_ends, end_marker)):
            found[req_index] = _last_match(text, marker, scanned[req_index], found[req_index])
        scanned[req_index] = max(0, len(text) + 1 - MAX_LEN)


@replaces("gpu.sample.thinking_budget._thinking_budget_kernel")
def force_end(
    grid: Any,
    logits: Tensor,
    _stride: int,
    req_indices: Array,
    budgets: Array,
    all_token_ids: Array,
    _tokens_stride: int,
    total_lens: Array,
    inputs: Array,
    depths: Array,
    last_starts: Array,
    last_ends: Array,
    start_marker: Array,
    end_marker: Array,
    forced: Array,
    **_: Any,
) -> None:
    for row in np.flatnonzero(budgets[req_indices] >= 0).tolist():
        req_index = req_indices[row]
        known = total_lens[req_index]
        text = np.append(all_token_ids[req_index, :known], drafts_before(row, inputs, depths))
        start = _last_match(
            text, start_marker, known + 1 - len(start_marker), last_starts[req_index]
        )
        end = _last_match(text, end_marker, known + 1 - len(end_marker), last_ends[req_index])
        if start > end and len(text) - start - len(start_marker) >= budgets[req_index]:
            begun = [n for n in range(1, len(forced)) if np.array_equal(text[-n:], forced[:n])]
            logits[row, forced[max(begun, default=0)]] = FORCED_LOGIT
