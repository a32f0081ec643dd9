"""The bookkeeping of recurrent states: which block holds each, and how many drafts stand."""

from typing import Any

from torch import Tensor

from .twin import replaces


def _put(values: Tensor, req_indices: Tensor, new: Tensor) -> None:
    """values[req_indices] = new, except where the index is -1."""
    rows = req_indices.clamp(min=0)
    values.index_add_(0, rows, ((new - values[rows]) * (req_indices >= 0)).to(values.dtype))


@replaces("mamba_utils.preprocess_mamba_align_fused_kernel", in_torch=True)
def advance_columns(
    grid: Any,
    req_indices: Tensor,
    columns: Tensor,
    num_computed: Tensor,
    query_start_loc: Tensor,
    num_accepted: Tensor,
    previous_columns: Tensor,
    skips: Tensor,
    num_reqs: int,
    MAMBA_BLOCK_SIZE: int,
    **_: Any,
) -> None:
    req_indices, num_rows = req_indices[:num_reqs], query_start_loc[: num_reqs + 1].diff()
    old, accepted = columns[req_indices], num_accepted[req_indices]
    new = (num_computed[req_indices] + num_rows - 1) // MAMBA_BLOCK_SIZE
    _put(previous_columns, req_indices, old)
    _put(columns, req_indices, new)
    _put(skips, req_indices, (accepted - 1).clamp(min=0))
    _put(num_accepted, req_indices, accepted.masked_fill((old >= 0) & (old != new), 1))


@replaces("gpu.model_states.mamba_hybrid._scatter_num_accepted_kernel", in_torch=True)
def record_num_accepted(grid: Any, req_indices: Tensor, num_sampled: Tensor, out: Tensor) -> None:
    _put(out, req_indices, num_sampled.clamp(min=1))
