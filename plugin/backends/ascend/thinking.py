"""`thinking_token_budget`, in Triton with no early returns or chained conditions."""

import triton
import triton.language as tl
from torch import Tensor

FORCED_LOGIT = tl.constexpr(1e9)


@triton.jit
def _matches(text, known, drafts, at, marker, length):
    """Whether the marker's first `length` tokens stand at `at`. Drafts follow `known` tokens."""
    misses = 0
    for i in range(length):
        old = tl.load(text + tl.minimum(at + i, known - 1))
        new = tl.load(drafts + tl.maximum(at + i - known + 1, 0))
        misses += (tl.where(at + i < known, old, new) != tl.load(marker + i)).to(tl.int32)
    return misses == 0


@triton.jit
def _last_match(text, known, drafts, since, end, marker, length, found):
    for at in range(tl.maximum(since, 0), end - length + 1):
        found = tl.where(_matches(text, known, drafts, at, marker, length), at, found)
    return found


@triton.jit
def _find_markers(
    states,
    budgets,
    texts,
    text_stride,
    total_lens,
    last_starts,
    last_ends,
    scanned,
    start_marker,
    end_marker,
    START: tl.constexpr,
    END: tl.constexpr,
):
    state = tl.load(states + tl.program_id(0)).to(tl.int64)
    if tl.load(budgets + state) >= 0:
        text, known = texts + state * text_stride, tl.load(total_lens + state)
        is_stale = tl.load(scanned + state) > known
        since = tl.where(is_stale, 0, tl.load(scanned + state))
        start = tl.where(is_stale, -1, tl.load(last_starts + state))
        end = tl.where(is_stale, -1, tl.load(last_ends + state))
        start = _last_match(text, known, text, since, known, start_marker, START, start)
        end = _last_match(text, known, text, since, known, end_marker, END, end)
        tl.store(last_starts + state, start)
        tl.store(last_ends + state, end)
        tl.store(scanned + state, tl.maximum(known + 1 - tl.maximum(START, END), 0))


@triton.jit
def _force_end(
    logits,
    stride,
    states,
    budgets,
    texts,
    text_stride,
    total_lens,
    inputs,
    depths,
    last_starts,
    last_ends,
    start_marker,
    end_marker,
    forced,
    START: tl.constexpr,
    END: tl.constexpr,
    FORCED: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    state, depth = tl.load(states + row).to(tl.int64), tl.load(depths + row)
    budget = tl.load(budgets + state)
    if budget >= 0:
        text, known = texts + state * text_stride, tl.load(total_lens + state)
        drafts, size = inputs + row - depth, known + depth
        start, end = tl.load(last_starts + state), tl.load(last_ends + state)
        start = _last_match(
            text, known, drafts, known + 1 - START, size, start_marker, START, start
        )
        end = _last_match(text, known, drafts, known + 1 - END, size, end_marker, END, end)
        if (start > end) & (size - start - START >= budget):
            begun = 0
            for count in range(1, tl.minimum(FORCED, size + 1)):
                is_there = _matches(text, known, drafts, size - count, forced, count)
                begun = tl.where(is_there, count, begun)
            tl.store(logits + row * stride + tl.load(forced + begun), FORCED_LOGIT)


def apply_budget(
    logits: Tensor,
    states: Tensor,
    row_states: Tensor,
    budgets: Tensor,
    all_token_ids: Tensor,
    total_lens: Tensor,
    inputs: Tensor,
    depths: Tensor,
    last_starts: Tensor,
    last_ends: Tensor,
    scanned: Tensor,
    start_marker: Tensor,
    end_marker: Tensor,
    forced: Tensor,
) -> None:
    texts = budgets, all_token_ids, all_token_ids.stride(0), total_lens
    found, markers = (last_starts, last_ends), (start_marker, end_marker)
    lengths = {"START": len(start_marker), "END": len(end_marker)}
    _find_markers[len(states),](states, *texts, *found, scanned, *markers, **lengths)
    rows = logits, logits.stride(0), row_states, *texts, inputs, depths
    _force_end[len(logits),](*rows, *found, *markers, forced, **lengths, FORCED=len(forced))
