"""The inputs of an MTP head with several modules, for text alone.

Each module reads one token further ahead than the one before. So the last tokens of a step rest on
drafts, and if those are rejected, the next step runs them again, in place of the rejected ones.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backends.utils import PAD_SLOT_ID

from .implementation import replaces, requests_of_tokens

MODULE = "gpu.spec_decode.multi_module_mtp.speculator"


def _num_redone(batch: Any, num_rejected: Tensor, num_cached: Tensor) -> Tensor:
    return torch.minimum((num_rejected - 1).clamp(min=0), num_cached[batch.idx_mapping])


def _fill(
    out: Tensor, new: Tensor, cached: Tensor, batch: Any, num_rejected: Tensor, num_redone: Tensor
) -> None:
    """Gives each request the last `num_redone` rows of `cached`, then its kept rows of `new`."""
    starts, size = batch.query_start_loc[: batch.num_reqs + 1], batch.num_tokens
    rows, request = requests_of_tokens(starts, size)
    sources = rows - num_redone[request]
    back = sources - starts[request]
    is_kept = sources < (starts[1:] - num_rejected)[request]
    old, like_rows = cached[batch.idx_mapping[request], back.clamp(max=-1)], (-1, 1)[: new.ndim]
    values = torch.where((back < 0).view(like_rows), old, new[sources.clamp(min=0)])
    out[:size] = torch.where(is_kept.view(like_rows), values, out[:size])


@replaces(f"{MODULE}.prepare_input_buffers", in_torch=True, ignores="max_num_reqs")
def prepare_tokens(
    num_reqs: int,
    input_batch: Any,
    cached_draft_input_ids: Tensor,
    num_cached_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    last_sampled: Tensor,
    next_prefill_tokens: Tensor,
    draft_input_id_overrides: Tensor,
    input_buffers: Any,
    last_token_indices: Tensor,
    num_speculative_steps: int,
) -> None:
    """known_tokens: what later modules take in place of drafts, in the middle of a prompt."""
    starts, req_indices = input_batch.query_start_loc[: num_reqs + 1], input_batch.idx_mapping
    num_redone, has_sampled = (
        _num_redone(input_batch, num_rejected, num_cached_tokens),
        num_sampled > 0,
    )
    ahead = next_prefill_tokens[:num_speculative_steps, req_indices].T
    draft_input_id_overrides[:num_reqs] = torch.where(has_sampled[:, None], -1, ahead[:, 1:])
    last_token_indices[:num_reqs] = last = starts[1:] - 1 - num_rejected + num_redone

    _fill(
        input_buffers.input_ids,
        input_batch.input_ids.roll(-1),
        cached_draft_input_ids,
        input_batch,
        num_rejected,
        num_redone,
    )
    newest = torch.where(has_sampled, last_sampled[req_indices, 0], ahead[:, 0])
    input_buffers.input_ids[last] = newest.int()
    rows, request = requests_of_tokens(starts, size := input_batch.num_tokens)
    positions = input_batch.positions[:size] - num_redone[request]
    input_buffers.positions[:size] = torch.where(
        rows <= last[request], positions, input_buffers.positions[:size]
    )
    input_buffers.seq_lens[:num_reqs] = input_batch.seq_lens[:num_reqs] - num_redone
    input_buffers.query_start_loc[num_reqs:] = starts[num_reqs]
    input_buffers.seq_lens[num_reqs:].zero_()
    last_token_indices[num_reqs:].zero_()


@replaces(
    f"{MODULE}.prepare_input_hidden_states_and_embeddings",
    in_torch=True,
    ignores="num_reqs max_query_len input_embeds cached_draft_input_embeds input_buffers "
    "num_speculative_steps",
)
def prepare_hidden_states(
    hidden_states: Tensor,
    target_hidden_states: Tensor,
    cached_target_hidden_states: Tensor,
    num_cached_tokens: Tensor,
    input_batch: Any,
    num_rejected: Tensor,
) -> None:
    num_redone = _num_redone(input_batch, num_rejected, num_cached_tokens)
    _fill(
        hidden_states,
        target_hidden_states,
        cached_target_hidden_states,
        input_batch,
        num_rejected,
        num_redone,
    )


@replaces(f"{MODULE}.pad_trailing_draft_slots", in_torch=True)
def pad_spare_slots(
    slot_mappings: Tensor, query_start_loc: Tensor, last_token_indices: Tensor, num_reqs: int
) -> None:
    rows, request = requests_of_tokens(query_start_loc[: num_reqs + 1], slot_mappings.shape[1])
    slot_mappings.masked_fill_(rows > last_token_indices[request], PAD_SLOT_ID)


@replaces(
    f"{MODULE}.cache_inputs", in_torch=True, ignores="draft_input_embeds cached_draft_input_embeds"
)
def cache_last_rows(
    input_buffers: Any,
    draft_input_hidden_states: Tensor,
    cached_draft_input_ids: Tensor,
    cached_target_hidden_states: Tensor,
    num_cached_tokens: Tensor,
    last_token_indices: Tensor,
    idx_mapping: Tensor,
    num_reqs: int,
    num_speculative_steps: int,
    use_input_embeds: bool,
) -> None:
    # Every index looks for its request, since a graph's spare requests have none to write to.
    found = (
        idx_mapping[:num_reqs]
        == torch.arange(len(num_cached_tokens), device=draft_input_hidden_states.device)[:, None]
    )
    request, is_in_step = found.int().argmax(1), found.any(1)
    rows = last_token_indices[request, None] + torch.arange(
        2 - num_speculative_steps, 1, device=draft_input_hidden_states.device
    )
    is_new = is_in_step[:, None] & (rows >= input_buffers.query_start_loc[request, None])
    rows = rows.clamp(min=0)
    cached_draft_input_ids[:] = torch.where(
        is_new, input_buffers.input_ids[rows], cached_draft_input_ids
    )
    cached_target_hidden_states[:] = torch.where(
        is_new[..., None], draft_input_hidden_states[rows], cached_target_hidden_states
    )
    num_cached_tokens[:] = torch.where(is_in_step, is_new.sum(1), num_cached_tokens)


@replaces(f"{MODULE}.update_draft_inputs", in_torch=True, ignores="draft_embeds input_embeds")
def shift_tokens(
    draft_tokens: Tensor,
    input_buffers: Any,
    last_token_indices: Tensor,
    idx_mapping: Tensor,
    num_reqs: int,
) -> None:
    tokens = input_buffers.input_ids
    rows, request = requests_of_tokens(input_buffers.query_start_loc[: num_reqs + 1], len(tokens))
    shifted = torch.where(
        rows == last_token_indices[request], draft_tokens[request], tokens.roll(-1)
    )
    is_real = (rows <= last_token_indices[request]) & (idx_mapping[request] >= 0)
    tokens[:] = torch.where(is_real, shifted, tokens)
