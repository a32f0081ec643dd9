"""The bookkeeping of recurrent states: which block holds each, and how many drafts stand."""

from typing import Any

from torch import Tensor

from .implementation import replaces


def _put(values: Tensor, req_indices: Tensor, new: Tensor) -> None:
    """values[req_indices] = new, except where the index is -1."""
    rows = req_indices.clamp(min=0)
    values.index_add_(0, rows, ((new - values[rows]) * (req_indices >= 0)).to(values.dtype))


@replaces(
    "mamba_utils.preprocess_mamba_align_fused_kernel", in_torch=True, ignores="HAS_IDX_MAPPING"
)
def advance_columns(
    grid: Any,
    idx_mapping: Tensor,
    state_idx: Tensor,
    num_computed_tokens: Tensor,
    query_start_loc: Tensor,
    num_accepted_tokens: Tensor,
    src_col: Tensor,
    src_off: Tensor,
    num_reqs: int,
    MAMBA_BLOCK_SIZE: int,
) -> None:
    idx_mapping, num_rows = idx_mapping[:num_reqs], query_start_loc[: num_reqs + 1].diff()
    old, accepted = state_idx[idx_mapping], num_accepted_tokens[idx_mapping]
    new = (num_computed_tokens[idx_mapping] + num_rows - 1) // MAMBA_BLOCK_SIZE
    _put(src_col, idx_mapping, old)
    _put(state_idx, idx_mapping, new)
    _put(src_off, idx_mapping, (accepted - 1).clamp(min=0))
    _put(num_accepted_tokens, idx_mapping, accepted.masked_fill((old >= 0) & (old != new), 1))


@replaces("gpu.model_states.mamba_hybrid._scatter_num_accepted_kernel", in_torch=True)
def record_num_accepted(
    grid: Any, idx_mapping: Tensor, num_sampled: Tensor, num_accepted: Tensor
) -> None:
    _put(num_accepted, idx_mapping, num_sampled.clamp(min=1))
