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
    states: Array,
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
    for state in states[budgets[states] >= 0]:
        text = all_token_ids[state, : total_lens[state]]
        if scanned[state] > len(text):
            scanned[state], last_starts[state], last_ends[state] = 0, -1, -1
        for found, marker in ((last_starts, start_marker), (last_ends, end_marker)):
            found[state] = _last_match(text, marker, scanned[state], found[state])
        scanned[state] = max(0, len(text) + 1 - MAX_LEN)


@replaces("gpu.sample.thinking_budget._thinking_budget_kernel")
def force_end(
    grid: Any,
    logits: Tensor,
    _stride: int,
    states: Array,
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
    for row in np.flatnonzero(budgets[states] >= 0).tolist():
        state = states[row]
        known = total_lens[state]
        text = np.append(all_token_ids[state, :known], drafts_before(row, inputs, depths))
        start = _last_match(text, start_marker, known + 1 - len(start_marker), last_starts[state])
        end = _last_match(text, end_marker, known + 1 - len(end_marker), last_ends[state])
        if start > end and len(text) - start - len(start_marker) >= budgets[state]:
            begun = [n for n in range(1, len(forced)) if np.array_equal(text[-n:], forced[:n])]
            logits[row, forced[max(begun, default=0)]] = FORCED_LOGIT
