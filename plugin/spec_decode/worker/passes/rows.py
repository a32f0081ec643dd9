"""Which rows each kind of pass has. `ops.lay_out_draft` turns them into a model's inputs."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.states import RequestState

from ...values import DraftPlan
from ..step import DraftContext


class Rows(NamedTuple):
    """Each request has `num_kept` tokens of the text, then its next token, then masks."""

    # These two are on the host, so that sizing a pass needs no wait for the device.
    num_rows: np.ndarray
    max_seq_lens: np.ndarray
    first_positions: Tensor
    num_kept: Tensor
    next_tokens: Tensor
    # A request's kept tokens are in `source_ids`, from its entry in `source_starts`.
    source_ids: Tensor
    source_starts: Tensor


def first_pass(
    context: DraftContext, plan: DraftPlan, extra: int, max_model_len: int, *, exact: bool
) -> Rows:
    """The target's rows, and `extra` more for each request.

    exact: whether to read the numbers of rejected drafts on the host, and drop their rows.
    Otherwise those rows stay, as spare masks that nothing attends to.
    """
    batch, num_reqs = context.batch, context.batch.num_reqs
    dropped = context.num_rejected.numpy(force=True) if exact else 0
    seq_lens = batch.seq_lens_cpu_upper_bound.numpy()[:num_reqs] - dropped
    num_rows = np.diff(batch.query_start_loc_np[: num_reqs + 1]) - dropped
    starts, num_kept = batch.query_start_loc[:num_reqs], context.num_kept
    if plan.skipped_prompts:  # Every request needs a row, so these keep their last.
        is_skipped = [name in plan.skipped_prompts for name in batch.req_ids]
        cut = (num_rows - 1) * is_skipped
        cut_on_device = async_tensor_h2d(cut, starts.device, starts.dtype)
        num_rows, starts, num_kept = (
            num_rows - cut,
            starts + cut_on_device,
            num_kept - cut_on_device,
        )
    room = np.clip(max_model_len - seq_lens, 0, extra)
    return Rows(
        num_rows=num_rows + room,
        max_seq_lens=seq_lens + room,
        first_positions=batch.positions.index_select(0, starts),
        num_kept=num_kept,
        next_tokens=context.next_tokens,
        source_ids=batch.input_ids,
        source_starts=starts,
    )


def next_pass(last: Rows, tokens: Tensor, positions: Tensor, max_model_len: int) -> Rows:
    """One row a request, for the draft `tokens` that came from the rows at `positions`.

    At the end of the context a row stays in place. The scheduler drops the drafts from there on.
    """
    return last._replace(
        num_rows=np.ones_like(last.num_rows),
        max_seq_lens=np.minimum(last.max_seq_lens + 1, max_model_len),
        first_positions=(positions + 1).clamp(max=max_model_len - 1),
        num_kept=torch.zeros_like(last.num_kept),
        next_tokens=tokens,
    )


def missed_spans(context: DraftContext, plan: DraftPlan) -> tuple[np.ndarray, np.ndarray]:
    """Where each request's text without draft KV begins, and how far it is to catch up now."""
    batch, num_reqs = context.batch, context.batch.num_reqs
    ends = batch.seq_lens_cpu_upper_bound.numpy()[:num_reqs]
    ends = ends - np.diff(batch.query_start_loc_np[: num_reqs + 1])
    gaps = [plan.catch_up.get(name, end) for name, end in zip(batch.req_ids, ends, strict=True)]
    stops = [
        plan.catch_up_ends.get(name, end) for name, end in zip(batch.req_ids, ends, strict=True)
    ]
    return np.array(gaps), np.array(stops)


def of_text(
    context: DraftContext,
    requests: RequestState,
    begins: np.ndarray,
    ends: np.ndarray,
    max_rows: int,
) -> Iterator[Rows]:
    """Passes over a span of each request's text, `max_rows` at a time.

    Every request needs a row in each pass. One with nothing left gets the position at its end,
    which a later pass overwrites.
    """
    batch, num_reqs, device = context.batch, context.batch.num_reqs, context.next_tokens.device
    left = np.maximum(ends - begins, 0)
    while left.any():
        before = left.cumsum() - left
        taken = np.clip(max_rows - num_reqs - before, 1, None).clip(max=left)
        num_rows, firsts = np.maximum(taken, 1), ends - left
        starts = num_rows.cumsum() - num_rows
        places = np.repeat([batch.idx_mapping_np, firsts - starts], num_rows, axis=1)
        places[1] += np.arange(num_rows.sum())
        req_indices, positions = async_tensor_h2d(places, device, torch.int64)
        num_kept, row_starts = async_tensor_h2d(np.stack([num_rows, starts]), device, torch.int32)
        yield Rows(
            num_rows=num_rows,
            max_seq_lens=(firsts + num_rows).astype(np.int32),
            first_positions=positions[row_starts],
            num_kept=num_kept,
            next_tokens=torch.zeros_like(context.next_tokens),
            source_ids=requests.all_token_ids.gpu[req_indices, positions],
            source_starts=row_starts,
        )
        left -= taken
