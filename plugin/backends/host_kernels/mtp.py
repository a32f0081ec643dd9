"""The inputs of an MTP head with several modules, for text alone.

Each module reads one token further ahead than the one before. So the last rows of a step rest on
drafts, and if those are rejected, the next step runs the rows again, in place of the rejected ones.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backends.utils import PAD_SLOT_ID

from .twin import replaces, requests_of_rows

MODULE = "gpu.spec_decode.multi_module_mtp.speculator"


def _num_redone(batch: Any, num_rejected: Tensor, num_cached: Tensor) -> Tensor:
    return torch.minimum((num_rejected - 1).clamp(min=0), num_cached[batch.idx_mapping])


def _fill(
    out: Tensor, new: Tensor, cached: Tensor, batch: Any, num_rejected: Tensor, num_redone: Tensor
) -> None:
    """Gives each request the last `num_redone` rows of `cached`, then its kept rows of `new`."""
    starts, size = batch.query_start_loc[: batch.num_reqs + 1], batch.num_tokens
    rows, request = requests_of_rows(starts, size)
    sources = rows - num_redone[request]
    back = sources - starts[request]
    is_kept = sources < (starts[1:] - num_rejected)[request]
    old, like_rows = cached[batch.idx_mapping[request], back.clamp(max=-1)], (-1, 1)[: new.ndim]
    values = torch.where((back < 0).view(like_rows), old, new[sources.clamp(min=0)])
    out[:size] = torch.where(is_kept.view(like_rows), values, out[:size])


@replaces(f"{MODULE}.prepare_input_buffers", in_torch=True)
def prepare_tokens(
    count: int,
    batch: Any,
    cached_ids: Tensor,
    num_cached: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    last_sampled: Tensor,
    next_prefill_tokens: Tensor,
    known_tokens: Tensor,
    buffers: Any,
    last_rows: Tensor,
    _max_num_reqs: int,
    num_drafts: int,
) -> None:
    """known_tokens: what later modules take in place of drafts, in the middle of a prompt."""
    starts, req_indices = batch.query_start_loc[: count + 1], batch.idx_mapping
    num_redone, has_sampled = _num_redone(batch, num_rejected, num_cached), num_sampled > 0
    ahead = next_prefill_tokens[:num_drafts, req_indices].T
    known_tokens[:count] = torch.where(has_sampled[:, None], -1, ahead[:, 1:])
    last_rows[:count] = last = starts[1:] - 1 - num_rejected + num_redone

    _fill(buffers.input_ids, batch.input_ids.roll(-1), cached_ids, batch, num_rejected, num_redone)
    newest = torch.where(has_sampled, last_sampled[req_indices, 0], ahead[:, 0])
    buffers.input_ids[last] = newest.int()
    rows, request = requests_of_rows(starts, size := batch.num_tokens)
    positions = batch.positions[:size] - num_redone[request]
    buffers.positions[:size] = torch.where(
        rows <= last[request], positions, buffers.positions[:size]
    )
    buffers.seq_lens[:count] = batch.seq_lens[:count] - num_redone
    buffers.query_start_loc[count:] = starts[count]
    buffers.seq_lens[count:].zero_()
    last_rows[count:].zero_()


@replaces(f"{MODULE}.prepare_input_hidden_states_and_embeddings", in_torch=True)
def prepare_hidden_states(
    _count: int,
    _max_query_len: int,
    hidden: Tensor,
    target_hidden: Tensor,
    cached_hidden: Tensor,
    num_cached: Tensor,
    _embeddings: None,
    _cached_embeddings: None,
    batch: Any,
    _buffers: Any,
    num_rejected: Tensor,
    _num_drafts: int,
) -> None:
    num_redone = _num_redone(batch, num_rejected, num_cached)
    _fill(hidden, target_hidden, cached_hidden, batch, num_rejected, num_redone)


@replaces(f"{MODULE}.pad_trailing_draft_slots", in_torch=True)
def pad_spare_slots(slots: Tensor, query_start_loc: Tensor, last_rows: Tensor, count: int) -> None:
    rows, request = requests_of_rows(query_start_loc[: count + 1], slots.shape[1])
    slots.masked_fill_(rows > last_rows[request], PAD_SLOT_ID)


@replaces(f"{MODULE}.cache_inputs", in_torch=True)
def cache_last_rows(
    buffers: Any,
    _embeddings: None,
    hidden: Tensor,
    cached_ids: Tensor,
    _cached_embeddings: None,
    cached_hidden: Tensor,
    num_cached: Tensor,
    last_rows: Tensor,
    req_indices: Tensor,
    count: int,
    num_drafts: int,
    use_input_embeds: bool,
) -> None:
    # Every index looks for its request, since a graph's spare requests have none to write to.
    found = req_indices[:count] == torch.arange(len(num_cached), device=hidden.device)[:, None]
    request, is_in_step = found.int().argmax(1), found.any(1)
    rows = last_rows[request, None] + torch.arange(2 - num_drafts, 1, device=hidden.device)
    is_new = is_in_step[:, None] & (rows >= buffers.query_start_loc[request, None])
    rows = rows.clamp(min=0)
    cached_ids[:] = torch.where(is_new, buffers.input_ids[rows], cached_ids)
    cached_hidden[:] = torch.where(is_new[..., None], hidden[rows], cached_hidden)
    num_cached[:] = torch.where(is_in_step, is_new.sum(1), num_cached)


@replaces(f"{MODULE}.update_draft_inputs", in_torch=True)
def shift_tokens(
    drafts: Tensor,
    _draft_embeddings: None,
    buffers: Any,
    _embeddings: None,
    last_rows: Tensor,
    req_indices: Tensor,
    count: int,
) -> None:
    tokens = buffers.input_ids
    rows, request = requests_of_rows(buffers.query_start_loc[: count + 1], len(tokens))
    shifted = torch.where(rows == last_rows[request], drafts[request], tokens.roll(-1))
    is_real = (rows <= last_rows[request]) & (req_indices[request] >= 0)
    tokens[:] = torch.where(is_real, shifted, tokens)
